// Runs a grid. Each thread of a block is a fiber, which goes as far as it can before another has a
// turn, and so does each warp. That is the order most likely to show a missing barrier.

#include <sys/mman.h>
#include <ucontext.h>

struct dim3 { unsigned x; };
extern "C" { dim3 threadIdx, blockIdx, blockDim; }

namespace {

constexpr int WARP = 32, MOST_THREADS = 1024, STACK_BYTES = 1 << 18;
enum State { READY, AT_BARRIER, AT_SHUFFLE, DONE };

struct Thread {
  void* resume[5];
  State state;
  unsigned long long word;
  int lane;
} threads[MOST_THREADS];

void* scheduler[5];
int fibers;  // They last, since `swapcontext` makes a system call and a jump does not.
void (*kernel)(long long*);
long long* arguments;
const char* fault;

__attribute__((noinline)) void jump(void** to) { __builtin_longjmp(to, 1); }
__attribute__((noinline)) void switch_to(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void wait(State state) {
  Thread& thread = threads[threadIdx.x];
  thread.state = state;
  switch_to(thread.resume, scheduler);
}

void fiber() {
  for (;;) {
    wait(DONE);
    kernel(arguments);
  }
}

__attribute__((noinline)) void add_fiber() {
  static ucontext_t context;
  getcontext(&context);
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  context.uc_stack.ss_sp = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, fiber, 0);
  threadIdx.x = fibers++;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

int count(const Thread* first, int size, State state) {
  int found = 0;
  for (int at = 0; at < size; at++) found += first[at].state == state;
  return found;
}

void run_warp(int start, bool reversed) {
  Thread* const warp = threads + start;
  while (!fault) {
    for (int turn = 0; turn < WARP; turn++) {
      threadIdx.x = start + (reversed ? WARP - 1 - turn : turn);
      if (threads[threadIdx.x].state == READY) switch_to(scheduler, threads[threadIdx.x].resume);
    }
    const int shuffling = count(warp, WARP, AT_SHUFFLE);
    if (!shuffling) return;
    if (shuffling < WARP) fault = "only some threads of a warp reach a shuffle";
    unsigned long long words[WARP];
    for (int lane = 0; lane < WARP; lane++) words[lane] = warp[lane].word;
    for (int lane = 0; lane < WARP && !fault; lane++) {
      warp[lane].word = words[warp[lane].lane];
      warp[lane].state = READY;
    }
  }
}

void run_block(int size, bool reversed) {
  while (!fault) {
    for (int at = 0; at < size; at++) threads[at].state = READY;
    for (int at = 0; at < size; at += WARP) run_warp(reversed ? size - WARP - at : at, reversed);
    const int waiting = count(threads, size, AT_BARRIER);
    if (!waiting || fault) return;
    if (waiting < size) fault = "only some threads of a block reach a barrier";
  }
}

}  // namespace

extern "C" {

void __syncthreads() { wait(AT_BARRIER); }

unsigned long long emulator_shuffle(unsigned mask, unsigned long long word, int lane) {
  if (mask != ~0u || lane < 0 || lane >= WARP) fault = "a shuffle has a partial mask or a bad lane";
  Thread& thread = threads[threadIdx.x];
  thread.word = word, thread.lane = lane;
  wait(AT_SHUFFLE);
  return thread.word;
}

// g++ calls this before a misaligned access, which a GPU refuses and most CPUs do not.
void __ubsan_handle_type_mismatch_v1(void*, void*) { fault = "an access is misaligned"; }

// Returns what went wrong, if anything did. The block's size is a multiple of the warp's.
const char* emulator_launch(void (*call)(long long*), long long* slots, int blocks, int size, bool reversed) {
  kernel = call, arguments = slots, blockDim.x = size, fault = nullptr;
  while (fibers < size) add_fiber();
  for (int at = 0; at < blocks && !fault; at++) {
    blockIdx.x = reversed ? blocks - 1 - at : at;
    run_block(size, reversed);
  }
  if (fault) fibers = 0;  // Some are in the middle of the kernel.
  return fault;
}

}
