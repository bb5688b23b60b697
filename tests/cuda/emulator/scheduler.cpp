// Runs a grid, one block at a time, on fibers.
#include <cstdint>
#include <cstdlib>
#include <numeric>
#include <random>
#include <ucontext.h>
#include <vector>

#include "device.hpp"

Dim threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr int WARP = 32, MAX_THREADS = 1024, STACK_BYTES = 64 * 1024;
enum Status { READY, AT_WARP_EXCHANGE, AT_BARRIER, DONE };

#if defined(__x86_64__) && defined(__linux__)
// swapcontext makes a system call at each switch, which would take most of the time.
using Context = void*;
extern "C" void switch_stacks(Context* from, Context* to);
asm(".text\nswitch_stacks:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov (%rsi), %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n");

void prepare(Context* context, char* stack, void (*entry)()) {
  void** top = reinterpret_cast<void**>(stack + STACK_BYTES);
  top[-2] = reinterpret_cast<void*>(entry);
  *context = top - 8;
}
#else
using Context = ucontext_t;
void switch_stacks(Context* from, Context* to) { swapcontext(from, to); }

void prepare(Context* context, char* stack, void (*entry)()) {
  getcontext(context);
  context->uc_stack = {stack, 0, STACK_BYTES};
  makecontext(context, entry, 0);
}
#endif

struct Fiber {
  Context context;
  Status status;
  int line;
  char* stack;
} fibers[MAX_THREADS];

Context scheduler;
void (*body)(void**);
void** arguments;
unsigned long long offered[WARP], exchanged[WARP];

void pause(Status status, int line) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.status = status;
  fiber.line = line;
  switch_stacks(&fiber.context, &scheduler);
}

void entry() {
  body(arguments);
  pause(DONE, 0);
}

bool agree(const Fiber* first, int count) {
  return std::all_of(first, first + count, [&](const Fiber& each) {
    return each.status == first->status && each.line == first->line && each.line >= 0;
  });
}

// Runs a warp up to a barrier or its end. False if its lanes part ways at a collective.
bool run_warp(int warp, bool reversed) {
  Fiber* lanes = fibers + warp * WARP;
  for (;;) {
    for (int k = 0; k < WARP; ++k) {
      threadIdx.x = warp * WARP + (reversed ? WARP - 1 - k : k);
      switch_stacks(&scheduler, &fibers[threadIdx.x].context);
    }
    if (!agree(lanes, WARP)) return false;
    if (lanes->status != AT_WARP_EXCHANGE) return true;
    memcpy(exchanged, offered, sizeof offered);
  }
}

bool run_block(bool reversed) {
  const int warps = blockDim.x / WARP;
  for (unsigned thread = 0; thread < blockDim.x; ++thread) {
    Fiber& fiber = fibers[thread];
    if (!fiber.stack) fiber.stack = static_cast<char*>(std::malloc(STACK_BYTES));
    prepare(&fiber.context, fiber.stack, entry);
  }
  do {
    for (int k = 0; k < warps; ++k) {
      if (!run_warp(reversed ? warps - 1 - k : k, reversed)) return false;
    }
    if (!agree(fibers, blockDim.x)) return false;
  } while (fibers->status != DONE);
  return true;
}

}  // namespace

void block_barrier(int line) { pause(AT_BARRIER, line); }

const unsigned long long* warp_exchange(unsigned long long value, int line) {
  offered[threadIdx.x % WARP] = value;
  pause(AT_WARP_EXCHANGE, line);
  return exchanged;
}

// False if threads diverged at a barrier or shuffle, which is undefined on a GPU.
extern "C" bool run_grid(void (*kernel)(void**), void** values, unsigned blocks, unsigned threads,
                         bool reversed) {
  body = kernel, arguments = values, gridDim.x = blocks, blockDim.x = threads;
  static std::minstd_rand random;
  std::vector<unsigned> order(blocks);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  for (unsigned block : order) {
    blockIdx.x = block;
    if (!run_block(reversed)) return false;
  }
  return true;
}
