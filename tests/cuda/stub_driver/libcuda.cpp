// The part of the stub that must be native: the functions of libcuda.so.1, and the
// calls on the launch path, which are timed. `gpus.py` has the rest.
#include <cstdint>
#include <cstring>
#include <sys/mman.h>

constexpr int NOT_INITIALIZED = 3, NOT_SUPPORTED = 801;

// A context is its device's number plus one.
thread_local intptr_t context;
thread_local int selected;  // what cudaSetDevice was last given, which outlives the context

extern "C" {

bool initialized, forked;

// Overwrites the start of a function with `mov rax, target; jmp rax`.
int redirect(char* function, void* target) {
  char jump[12] = {'\x48', '\xb8', 0, 0, 0, 0, 0, 0, 0, 0, '\xff', '\xe0'};
  std::memcpy(jump + 2, &target, 8);
  char* page = function - reinterpret_cast<uintptr_t>(function) % 4096;
  if (mprotect(page, function + sizeof jump - page, PROT_READ | PROT_WRITE | PROT_EXEC)) return 1;
  std::memcpy(function, jump, sizeof jump);
  return 0;
}

int succeed() { return 0; }

int not_capturing(void*, int* status) { return *status = 0; }

void select_device(int device) { selected = device; }

int get_device(int* device) {
  initialized = true;
  *device = context ? context - 1 : selected;
  return forked ? NOT_INITIALIZED : 0;
}

int cuDeviceGetCount(int* count) {
  *count = 2;
  return initialized && !forked ? 0 : NOT_INITIALIZED;
}

int cuCtxGetCurrent(intptr_t* current) {
  *current = context;
  return initialized && !forked ? 0 : NOT_INITIALIZED;
}

int cuCtxSetCurrent(intptr_t next) {
  context = next;
  return initialized && !forked ? 0 : NOT_INITIALIZED;
}

int cuGetErrorName(int, const char** text) { return *text = "CUDA_ERROR", 0; }
int cuGetErrorString(int, const char** text) { return *text = "from the stubbed driver", 0; }

// The padding makes room for the jump.
#define REDIRECTED(name) \
  int name() { asm(".skip 12, 0x90"); return NOT_SUPPORTED; }
REDIRECTED(cuDeviceGet)
REDIRECTED(cuDevicePrimaryCtxRetain)
REDIRECTED(cuGraphRetainUserObject)
REDIRECTED(cuLaunchKernel)
REDIRECTED(cuModuleGetFunction)
REDIRECTED(cuModuleLoadData)
REDIRECTED(cuModuleUnload)
REDIRECTED(cuPointerGetAttribute)
REDIRECTED(cuStreamGetCaptureInfo_v2)
REDIRECTED(cuThreadExchangeStreamCaptureMode)
REDIRECTED(cuUserObjectCreate)
}
