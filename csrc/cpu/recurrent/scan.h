// Recurrent layers, in one or both directions. Shapes are those of fastpose/ops/recurrent/scan.py; every array is
// contiguous, and 0 stands for one that is absent.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <tuple>
#include <vector>

#include "cpu/vector.h"

namespace fastpose::recurrent {

using Address = std::uintptr_t;

struct Shape {
  std::string cell;
  bool is_double, allows_bfloat16;
  Index inputs, hidden, outputs, directions, steps, batch, rows;
  Address lengths, offsets, reset;
};

// Each direction's work is cut into groups of batch entries, and those into slices of the hidden units.
struct Split {
  int threads, groups, slices;
};

enum Weight { ih, hh, bias_ih, bias_hh, hr, ch, weight_count };
using Weights = std::vector<std::array<Address, weight_count>>;  // per layer and direction

struct Forward {
  Address x, h0, c0, y, cells, hn, cn, saved;
  Index saved_size;
};

struct Backward {
  Address x, saved;
  Index saved_size;
  Address dy, dcells, dhn, dcn, dx, dh0, dc0;
};

// The packed slices of weights that never change, made as calls come to need them.
struct PackedWeights {
  std::mutex mutex;
  std::map<std::tuple<Address, Index, Index, bool>, std::shared_ptr<void>> slices;
};

// Runs as many layers as `weights` holds: one, if `io.saved` is given. `splits` has the first layer's, then the
// other layers'. `packed` may be null.
void forward(const Shape& shape, std::array<Split, 2> splits, const Weights& weights, PackedWeights* packed,
             const Forward& io);

// One layer. `dweights` is empty if they are not needed.
void backward(const Shape& shape, Split split, const Weights& weights, const Weights& dweights, const Backward& io);

}  // namespace fastpose::recurrent
