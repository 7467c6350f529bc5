// Runs a grid on the host, one cluster (or the whole of a cooperative grid) at a time, with a fiber per CUDA thread.
//
// A warp runs as far as it can before the next one starts, and so does a block, so that a missing barrier lets
// one read what another has not written yet, or overwrite what it has not read. Shared memory starts as NaN.
#include "machine.h"

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

namespace emulator {

Thread* running;

namespace {

constexpr int stack_bytes = 128 << 10, max_blocks = 144, max_threads = max_blocks * 512, guard_bytes = 16 << 10;

struct Barrier {
  int members = 0, arrived = 0, votes = 0, tally = 0;
  unsigned round = 0;

  void release_if_full() {
    if (arrived == 0 || arrived < members) return;
    tally = votes, arrived = votes = 0, ++round;
  }
};

struct Warp {
  Barrier barrier;
  alignas(16) unsigned char lanes[2][32 * lane_bytes];
};

struct Copy {
  void* to;
  unsigned char data[16];
  int bytes, group;
};

struct Fiber : Thread {
  jmp_buf resume;
  Warp* warp;
  Barrier* block_barrier;
  const unsigned* awaited;  // blocked while this holds `seen`
  unsigned seen;
  bool done;
  int groups;
  std::vector<Copy> copies;
};

// The emulator's use of a mailbox's eight bytes. The round is also the word that waiting threads watch.
struct Mailbox {
  unsigned round;
  int armed : 2, owed : 30;
};

struct Machine {
  void (*kernel)(const void*);
  const void* arguments;
  int shared_bytes, shared_stride, cluster;
  unsigned char* shared;
  Barrier cluster_barrier;
  jmp_buf scheduler, abort;
  std::vector<Fiber*> fibers;
  char message[512];
} machine;

Fiber& self() { return *static_cast<Fiber*>(running); }

// _longjmp rather than swapcontext, which makes a system call on every switch.
__attribute__((noinline)) void yield() {
  if (!_setjmp(self().resume)) _longjmp(machine.scheduler, 1);
}

__attribute__((noinline)) void resume(Fiber& fiber) {
  running = &fiber;
  if (!_setjmp(machine.scheduler)) _longjmp(fiber.resume, 1);
}

void block_while(const unsigned& word, unsigned value) {
  self().awaited = &word, self().seen = value;
  yield();
  self().awaited = nullptr;
}

int arrive(Barrier& barrier, bool vote = false) {
  const unsigned round = barrier.round;
  ++barrier.arrived, barrier.votes += vote;
  barrier.release_if_full();
  block_while(barrier.round, round);
  return barrier.tally;
}

void fiber_main() {
  for (;;) {
    yield();
    machine.kernel(machine.arguments);
    self().done = true;
    --self().block_barrier->members, self().block_barrier->release_if_full();
  }
}

__attribute__((noinline)) void create_fiber() {
  static char* stacks = static_cast<char*>(mmap(nullptr, size_t(stack_bytes) * max_threads, PROT_READ | PROT_WRITE,
                                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  static ucontext_t context;
  const size_t index = machine.fibers.size();
  getcontext(&context);
  context.uc_stack.ss_sp = stacks + index * stack_bytes;
  context.uc_stack.ss_size = stack_bytes - index % 61 * 64;  // staggered, or the stacks would share cache sets
  makecontext(&context, fiber_main, 0);
  machine.fibers.push_back(new Fiber{});
  running = machine.fibers.back();
  if (!_setjmp(machine.scheduler)) setcontext(&context);
}

// 0, 1, ... for order 0, the reverse for order 1, and otherwise a shuffle that the order seeds.
std::vector<int> sequence(int count, int order) {
  std::vector<int> items(count);
  for (int i = 0; i < count; ++i) items[i] = order == 1 ? count - 1 - i : i;
  unsigned seed = order;
  for (int i = count - 1; order > 1 && i > 0; --i) std::swap(items[i], items[rand_r(&seed) % (i + 1)]);
  return items;
}

// Repeats `advance` over the items until none moves, and says whether any did.
template <class Advance>
bool exhaust(const std::vector<int>& items, Advance advance) {
  for (bool ever = false;; ever = true) {
    bool moved = false;
    for (int item : items) moved |= advance(item);
    if (!moved) return ever;
  }
}

unsigned char* shared_of(int rank) { return machine.shared + guard_bytes + size_t(rank) * machine.shared_stride; }

void run_cluster(Index first, Index grid, int threads, int order) {
  const int warps_per_block = (threads + 31) / 32, cluster = machine.cluster;
  std::vector<Warp> warps(cluster * warps_per_block);
  std::vector<Barrier> blocks(cluster, Barrier{threads});
  machine.cluster_barrier = {cluster * threads};
  memset(machine.shared, 0xff, guard_bytes + size_t(cluster) * machine.shared_stride);
  for (int i = 0; i < cluster * threads; ++i) {
    Fiber& fiber = *machine.fibers[i];
    const unsigned rank = i / threads, thread = i % threads;
    static_cast<Thread&>(fiber) = {
        {thread, 0, 0}, {first.x + rank, first.y, first.z}, {unsigned(threads), 1, 1}, grid, shared_of(rank)};
    fiber.warp = &warps[rank * warps_per_block + thread / 32], ++fiber.warp->barrier.members;
    fiber.block_barrier = &blocks[rank], fiber.awaited = nullptr, fiber.done = false;
    fiber.groups = 0, fiber.copies.clear();
  }
  const auto warp_order = sequence(warps_per_block, order), lane_order = sequence(32, order);
  exhaust(sequence(cluster, order), [&](int rank) {
    return exhaust(warp_order, [&](int warp) {
      return exhaust(lane_order, [&](int lane) {
        if (warp * 32 + lane >= threads) return false;
        Fiber& fiber = *machine.fibers[rank * threads + warp * 32 + lane];
        if (fiber.done || (fiber.awaited && *fiber.awaited == fiber.seen)) return false;
        return resume(fiber), true;
      });
    });
  });
  for (int i = 0; i < cluster * threads; ++i)
    if (running = machine.fibers[i]; !self().done) fail("deadlock at a barrier, shuffle or mailbox");
  for (int rank = 0; rank < cluster; ++rank)
    for (int i = 0; i < guard_bytes; ++i)
      if ((shared_of(rank)[machine.shared_bytes + i] & shared_of(rank)[-1 - i]) != 0xff)
        fail("write outside shared memory");
}

void check_shared(const void* pointer, int bytes) {
  const auto offset = static_cast<const unsigned char*>(pointer) - running->shared;
  if (offset < 0 || offset + bytes > machine.shared_bytes) fail("address outside shared memory");
  if (offset % bytes) fail("misaligned address in shared memory");
}

void settle(Mailbox& mailbox) {
  if (mailbox.armed && mailbox.owed < 0) fail("a mailbox got more bytes than it expected");
  if (mailbox.armed && mailbox.owed == 0) mailbox.armed = 0, ++mailbox.round;
}

}  // namespace

void fail(const char* why) {
  const Thread& at = *running;
  snprintf(machine.message, sizeof machine.message, "%s (block %u, %u, %u, thread %u)", why, at.block.x, at.block.y,
           at.block.z, at.thread.x);
  _longjmp(machine.abort, 1);
}

int sync_block(bool vote) { return arrive(*self().block_barrier, vote); }

void sync_cluster() { arrive(machine.cluster_barrier); }

const unsigned char* exchange(const void* mine, int bytes) {
  Warp& warp = *self().warp;
  unsigned char* lanes = warp.lanes[warp.barrier.round & 1];
  memcpy(lanes + running->thread.x % 32 * lane_bytes, mine, bytes);
  arrive(warp.barrier);
  return lanes;
}

void mma(Operand operand, float* c, const unsigned* a, const unsigned* b) {
  // Each lane decodes its own words once, as two floats each. The second is zero for TF32.
  float mine[6][2];
  for (int i = 0; i < 6; ++i) {
    const unsigned word = i < 4 ? a[i] : b[i - 4];
    for (int part = 0; part < 2; ++part) {
      const unsigned short bits = word >> 16 * part;
      mine[i][part] = operand == Operand::half       ? float(__builtin_bit_cast(_Float16, bits))
                      : operand == Operand::bfloat16 ? __builtin_bit_cast(float, unsigned(bits) << 16)
                                                     : __builtin_bit_cast(float, part ? 0 : word & 0xffffe000);
    }
  }
  const auto lanes = reinterpret_cast<const float(*)[6][2]>(exchange(mine, sizeof mine));
  const int lane = running->thread.x % 32;
  for (int i = 0; i < 4; ++i) {
    const int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
    double sum = c[i];
    for (int word = 0; word < 8; ++word) {
      const float* left = lanes[row % 8 * 4 + word % 4][row / 8 + word / 4 * 2];
      const float* right = lanes[column * 4 + word % 4][4 + word / 4];
      sum += double(left[0]) * right[0] + double(left[1]) * right[1];
    }
    c[i] = sum;
  }
}

void* in_block(const void* pointer, int rank) {
  check_shared(pointer, 1);
  if (rank < 0 || rank >= machine.cluster) fail("no such block in the cluster");
  if (machine.cluster_barrier.round == 0) fail("a block may not have started before the first cluster_sync");
  if (machine.fibers[rank * running->block_size.x]->block_barrier->members == 0) fail("that block has exited");
  return shared_of(rank) + (static_cast<const unsigned char*>(pointer) - running->shared);
}

// The destination is NaN from the start of a copy until the wait for it.
void copy_async(void* to, const void* from, int bytes, int size) {
  check_shared(to, bytes);
  if (reinterpret_cast<uintptr_t>(from) % bytes) fail("misaligned source of an asynchronous copy");
  Copy copy{to, {}, bytes, self().groups};
  memcpy(copy.data, from, size);
  memset(to, 0xff, bytes);
  self().copies.push_back(copy);
}

void commit_copies() { ++self().groups; }

void wait_for_copies(int pending) {
  auto& copies = self().copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < self().groups - pending; ++copy)
    memcpy(copy->to, copy->data, copy->bytes);
  copies.erase(copies.begin(), copy);
}

void wait_for_count(const unsigned* counter, unsigned count) {
  while (int(*counter - count) < 0) block_while(*counter, *counter);
}

void open_mailbox(void* mailbox) {
  check_shared(mailbox, 8);
  *static_cast<Mailbox*>(mailbox) = {};
}

void expect_bytes(void* address, int bytes) {
  auto& mailbox = *static_cast<Mailbox*>(address);
  if (mailbox.armed) fail("a mailbox is unopened, or its round has not ended");
  mailbox.armed = 1, mailbox.owed += bytes;
  settle(mailbox);
}

void wait_for_round(void* address, int round) {
  auto& mailbox = *static_cast<Mailbox*>(address);
  if (mailbox.round == unsigned(round)) block_while(mailbox.round, round);
  if (mailbox.round != unsigned(round) + 1) fail("a mailbox's parity does not identify the round waited for");
}

void send(void* to, const void* from, int bytes, void* address, int rank) {
  check_shared(to, bytes);
  memcpy(in_block(to, rank), from, bytes);
  auto& mailbox = *static_cast<Mailbox*>(in_block(address, rank));
  if (mailbox.armed < 0) fail("a mailbox is unopened");
  mailbox.owed -= bytes;
  settle(mailbox);
}

}  // namespace emulator

using namespace emulator;

// Returns null, or what went wrong.
extern "C" const char* run_grid(void (*kernel)(const void*), const void* const* parameters, unsigned x, unsigned y,
                                unsigned z, int threads, int cluster, int shared_bytes, int order) {
  static const auto shared =
      static_cast<unsigned char*>(aligned_alloc(128, (max_blocks + 1) * ((256 << 10) + guard_bytes)));
  machine.kernel = kernel, machine.arguments = parameters[0], machine.cluster = cluster, machine.shared = shared;
  machine.shared_bytes = shared_bytes, machine.shared_stride = (shared_bytes + 127) / 128 * 128 + guard_bytes;
  if (_setjmp(machine.abort)) {
    for (Fiber* fiber : machine.fibers) delete fiber;
    machine.fibers.clear();
    return machine.message;
  }
  while (int(machine.fibers.size()) < threads * cluster) create_fiber();
  const unsigned across = x / cluster;
  for (unsigned i : sequence(across * y * z, order))
    run_cluster({i % across * cluster, i / across % y, i / across / y}, {x, y, z}, threads, order);
  return nullptr;
}

// Kernels are compiled with these of the compiler's sanitizers, whose reports all begin with a source location.
struct Location {
  const char* file;
  unsigned line;
};

#define REPORT(check, what)                                        \
  extern "C" void __ubsan_handle_##check(const Location* at) {     \
    char why[400];                                                 \
    snprintf(why, sizeof why, what " at %s:%u", at->file, at->line); \
    fail(why);                                                     \
  }
REPORT(type_mismatch_v1, "misaligned or null address")
REPORT(out_of_bounds, "index out of bounds")
REPORT(add_overflow, "integer overflow")
REPORT(sub_overflow, "integer overflow")
REPORT(mul_overflow, "integer overflow")
REPORT(negate_overflow, "integer overflow")
REPORT(divrem_overflow, "integer overflow")
