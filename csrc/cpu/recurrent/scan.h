// One recurrent layer, in one or both directions. Shapes are those of fastpose/ops/recurrent/scan.py; every array is
// contiguous, and 0 stands for one that is absent.
#pragma once

#include <array>
#include <cstdint>
#include <string>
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
using Weights = std::vector<std::array<Address, weight_count>>;  // per direction

struct Forward {
  Address x, h0, c0, y, cells, hn, cn, saved;
  Index saved_size;
};

struct Backward {
  Address x, saved;
  Index saved_size;
  Address dy, dcells, dhn, dcn, dx, dh0, dc0;
};

void forward(const Shape& shape, Split split, const Weights& weights, const Forward& io);

// `dweights` is empty if they are not needed.
void backward(const Shape& shape, Split split, const Weights& weights, const Weights& dweights, const Backward& io);

}  // namespace fastpose::recurrent
