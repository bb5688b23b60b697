// Counts the bytes that a kernel moves. ThreadSanitizer's instrumentation calls these at every
// load and store; its own runtime is not linked.
#include <cstdint>

#include "device.hpp"

struct Watched {
  const char* begin;
  uint64_t size;
  uint32_t* last_reader;  // of each byte: the thread's number in the grid, plus a warp
  uint64_t read, written;
};

namespace {

Watched* watched;
int count;

Watched* find(const char* address) {
  for (Watched* each = watched; each < watched + count; ++each) {
    if (uint64_t(address - each->begin) < each->size) return each;
  }
  return nullptr;
}

// When several lanes of a warp load one address, the hardware broadcasts it. A thread that loads
// it again is counted again, though it may hit a cache.
void read(const char* address, uint64_t bytes) {
  Watched* buffer = find(address);
  if (!buffer) return;
  const uint32_t reader = blockIdx.x * blockDim.x + threadIdx.x + 32;
  uint32_t& last = buffer->last_reader[address - buffer->begin];
  if (last == reader || last / 32 != reader / 32) buffer->read += bytes;
  last = reader;
}

void write(const char* address, uint64_t bytes) {
  if (Watched* buffer = find(address)) buffer->written += bytes;
}

}  // namespace

#define HOOKS(bytes)                                                       \
  void __tsan_read##bytes(const char* address) { read(address, bytes); }   \
  void __tsan_write##bytes(const char* address) { write(address, bytes); }

extern "C" {
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(const char* address, uint64_t bytes) { read(address, bytes); }
void __tsan_write_range(const char* address, uint64_t bytes) { write(address, bytes); }
void __tsan_init() {}
void watch(Watched* buffers, int how_many) { watched = buffers, count = how_many; }
}
