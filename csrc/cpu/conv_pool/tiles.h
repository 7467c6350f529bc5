// The tiles, or pooled pixels, that the forward pass must compute. Half of a depth crop's tiles see nothing but its
// flat background, as do a quarter of the next stage's. They all have one result, which is computed once and copied.
#pragma once

#include <vector>

#include "cpu/conv_pool/conv_pool.h"

namespace fastpose::conv_pool {

class Tiles {
 public:
  // The background is the batch's first pixel. Input that does not start flat is not looked at.
  Tiles(const Shape& shape, const Forward& pass, int threads);

  Index count() const { return before_.back(); }

  // Calls visit(row, x, length) for the runs that make up tiles [first, first + count). Rows count through the batch.
  template <class Visit>
  void for_each_run(Index first, Index count, const Visit& visit) const {
    Index row = std::upper_bound(before_.begin(), before_.end(), first) - before_.begin() - 1;
    for (const Index last = first + count; first < last; ++row) {
      const Index length = std::min(last, before_[row + 1]) - first;
      if (length) visit(row, spans_[row].first + first - before_[row], length);
      first += length;
    }
  }

  // Writes the results of the other tiles, once these are done.
  void fill_background(int threads) const;

  struct Span {
    Index first, last;
  };

 private:
  void narrow_to(const std::vector<Span>& input_rows);

  const Shape& shape_;
  const Forward& pass_;
  std::vector<Span> spans_;    // of each row
  std::vector<Index> before_;  // the number of tiles in earlier rows
  Index sample_ = -1;          // a background tile among those computed, as a pixel of the output
};

}  // namespace fastpose::conv_pool
