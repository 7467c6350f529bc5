// What an emulated kernel may ask of the scheduler in machine.cpp.
#pragma once

namespace emulator {

struct Index {
  unsigned x, y, z;
};

struct Thread {
  Index thread, block, block_size, grid_size;
  unsigned char* shared;
};

extern Thread* running;

[[noreturn]] void fail(const char* why);

// Returns how many threads passed a true `vote`.
int sync_block(bool vote);
void sync_cluster();

// Every lane of the warp gives up to `lane_bytes`, and gets all of them. They last until its next exchange.
constexpr int lane_bytes = 48;
const unsigned char* exchange(const void* mine, int bytes);

enum class Operand { half, bfloat16, tf32 };
void mma(Operand operand, float* c, const unsigned* a, const unsigned* b);

void copy_async(void* to, const void* from, int bytes, int size);
void commit_copies();
void wait_for_copies(int pending);

void wait_for_count(const unsigned* counter, unsigned count);

void open_mailbox(void* mailbox);
void expect_bytes(void* mailbox, int bytes);
void wait_for_round(void* mailbox, int round);
void send(void* to, const void* from, int bytes, void* mailbox, int rank);

}  // namespace emulator
