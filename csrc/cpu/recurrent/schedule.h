// Which rows exist at each step. Batch entries are ranked by falling length, so the live ones always come first and
// padded, packed and variable-length batches look alike to the scan.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/recurrent/scan.h"

namespace fastpose::recurrent {

class Schedule {
 public:
  explicit Schedule(const Shape& shape)
      : shape_(shape),
        lengths_(reinterpret_cast<const Index*>(shape.lengths)),
        offsets_(reinterpret_cast<const Index*>(shape.offsets)),
        reset_(reinterpret_cast<const std::uint8_t*>(shape.reset)) {
    if (!lengths_) return;
    entries_.resize(shape.batch);
    std::iota(entries_.begin(), entries_.end(), 0);
    std::stable_sort(entries_.begin(), entries_.end(), [&](Index a, Index b) { return length(a) > length(b); });
    starts_.assign(shape.steps + 1, 0);
    for (Index t = 0, live = shape.batch; t < shape.steps; ++t) {
      while (live > 0 && length(entries_[live - 1]) <= t) --live;
      starts_[t + 1] = starts_[t] + live;
    }
  }

  Index entry(Index rank) const { return lengths_ ? entries_[rank] : rank; }
  Index length(Index entry) const {
    return lengths_ ? std::clamp<Index>(lengths_[entry], 0, shape_.steps) : shape_.steps;
  }
  // Live rows are numbered by step, then rank.
  Index live_before(Index t) const { return lengths_ ? starts_[t] : t * shape_.batch; }
  Index live(Index t) const { return live_before(t + 1) - live_before(t); }
  // The row of the caller's matrices.
  Index row(Index t, Index entry) const { return (offsets_ ? offsets_[t] : t * shape_.batch) + entry; }

  // Whether the direction's initial state is replaced by zeros.
  bool starts_fresh(bool reverse, Index entry) const {
    return reset_ && !reverse && length(entry) > 0 && reset_[entry];
  }
  // Whether the state that step t produces is replaced by zeros before the direction's next step.
  bool cut_after(bool reverse, Index t, Index entry) const {
    if (!reset_) return false;
    return reverse ? t > 0 && reset_[row(t, entry)] : t + 1 < length(entry) && reset_[row(t + 1, entry)];
  }

  // Calls visit(row, is_live) for one of `parts` shares of the caller's rows.
  template <class Visit>
  void for_each_row(Index part, Index parts, const Visit& visit) const {
    for (Index row = shape_.rows * part / parts; row < shape_.rows * (part + 1) / parts; ++row)
      visit(row, !has_padding() || row / shape_.batch < length(row % shape_.batch));
  }
  bool has_padding() const { return lengths_ && !offsets_; }

 private:
  const Shape& shape_;
  const Index *lengths_, *offsets_;
  const std::uint8_t* reset_;
  std::vector<Index> entries_, starts_;
};

}  // namespace fastpose::recurrent
