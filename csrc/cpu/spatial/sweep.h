// The order in which one source's maps meet its priors, and the threads that go through it.
#pragma once

#include "cpu/spatial/pass.h"
#include "cpu/threads.h"
#include "cpu/workspace.h"

namespace fastpose::spatial {

struct Span {
  Index begin, end;

  static Span part(Index size, Index part, Index parts) { return {size * part / parts, size * (part + 1) / parts}; }
};

// Calls body(thread, task) for every task, each on whichever thread is free.
template <class Body>
void for_each_task(int threads, Index tasks, const Body& body) {
  std::atomic<Index> next{0};
  parallel(std::min<Index>(threads, tasks), [&](int thread, int) {
    [[maybe_unused]] const FlushSubnormals flush;
    for (Index task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) body(thread, task);
  });
}

// The place of a map or a prior while it is in use.
template <class T>
struct alignas(64) Slot {
  Vector<T> *operand, *gradient;
  Plane plane;
  Index member;  // the sample or the joint
  Index step;    // to the plane that comes next, for `make_operand`
  bool fresh;    // nothing has used it yet, and its operand is not made
  double dbias, variance;  // the latter of the gradient's round-off
};

// Samples meet joints in a table. A sweep keeps the operands of the shorter side, and takes those of the other a
// tile at a time. So memory stops growing with the batch, and with one sample no prior leaves the cache.
//
// Threads share no operands: passing one between cores was measured to cost more than making it again.
template <class T>
class Sweep {
  using V = Vector<T>;

 public:
  // For blocks of up to `samples` by `joints`.
  template <class Stored>
  Sweep(const Pass<T, Stored>& pass, int threads, Index samples, Index joints, bool gradients)
      : sources_(pass.call.sources),
        samples_kept_(samples <= joints),
        kept_(std::min(samples, joints)),
        kept_size_(pass.operand_size(samples_kept_ ? Plane::map : Plane::prior) * (1 + gradients)),
        tiled_size_(pass.operand_size(samples_kept_ ? Plane::prior : Plane::map) * (1 + gradients)),
        tile_(kept_ == 1 ? 1 : std::clamp<Index>(tile_bytes / (tiled_size_ * vector_bytes), 1, 4)),
        share_(pass.scratch_size + kept_ * kept_size_ + tile_ * tiled_size_),
        memory_(threads * share_ * vector_bytes),
        slots_(threads * (tile_ + kept_)) {
    Slot<T>* slot = slots_.data();
    for (int thread = 0; thread < threads; ++thread) {
      V* next = scratch(thread) + pass.scratch_size;
      for (Index i = 0; i < tile_ + kept_; ++i, ++slot) {
        const Index size = i < tile_ ? tiled_size_ : kept_size_;
        slot->operand = next, slot->gradient = gradients ? next + size / 2 : nullptr;
        next += size;
      }
    }
  }

  V* scratch(int thread) const { return memory_.as<V>() + thread * share_; }

  // Calls meet(map, prior, cell) for each cell of a block, numbered from 0 in the same order on every call, and
  // close(slot) for each map and prior after its last cell.
  template <class Meet, class Close>
  void run(int thread, const Work& work, Span samples, Span joints, const Meet& meet, const Close& close) {
    const auto open = [&](Slot<T>* slot, bool of_samples, Span span) {
      const std::vector<Index>& members = of_samples ? work.samples : work.joints;
      const Span all = of_samples ? samples : joints;
      for (Index i = span.begin; i < span.end; ++i, ++slot) {
        const bool last = i + 1 == all.end;
        slot->plane = of_samples ? Plane::map : Plane::prior;
        slot->member = members[i];
        slot->step = (members[last ? all.begin : i + 1] - members[i]) * sources_ + last;
        slot->fresh = true, slot->dbias = slot->variance = 0;
      }
      return slot;
    };
    Slot<T>*const tile = &slots_[thread * (tile_ + kept_)], *const kept = tile + tile_;
    Slot<T>* const kept_end = open(kept, samples_kept_, samples_kept_ ? samples : joints);
    const Span tiled = samples_kept_ ? joints : samples;
    Index cell = 0;
    for (Index begin = tiled.begin; begin < tiled.end; begin += tile_) {
      Slot<T>* const tile_end = open(tile, !samples_kept_, {begin, std::min(begin + tile_, tiled.end)});
      for (Slot<T>* a = kept; a < kept_end; ++a)
        for (Slot<T>* b = tile; b < tile_end; ++b) meet(samples_kept_ ? *a : *b, samples_kept_ ? *b : *a, cell++);
      std::for_each(tile, tile_end, close);
    }
    std::for_each(kept, kept_end, close);
  }

 private:
  static constexpr Index tile_bytes = 400 << 10;  // to stay in the second-level cache

  const Index sources_;
  const bool samples_kept_;
  const Index kept_, kept_size_, tiled_size_, tile_, share_;
  const Workspace memory_;
  std::vector<Slot<T>> slots_;
};

}  // namespace fastpose::spatial
