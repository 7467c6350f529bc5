#include "cpu/depth/crop.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <vector>

namespace fastpose {
namespace {

using Depth = std::uint16_t;

// From about 5,000 pixels, to the nearest 16 mm; 0 if all are holes.
int rough_median(const Depth* frame, int height, int width) {
  const int stride = std::max(1, width / 80);
  int histogram[4096] = {}, count = 0;
  for (int y = 0; y < height; y += stride)
    for (int x = 0; x < width; x += stride)
      if (const Depth depth = frame[std::size_t(y) * width + x]) ++histogram[depth >> 4], ++count;
  if (count == 0) return 0;
  int bin = 0;
  for (int seen = histogram[0]; 2 * seen < count;) seen += histogram[++bin];
  return bin * 16 + 8;
}

// The pixels [first, last) under one cell along one axis, and the share of the cell that each one takes.
struct Footprint {
  float low, high, density;
  int first, last;

  Footprint(double start, double cell, int index, int pixels) {
    // A cell narrower than a pixel is widened to one, which interpolates linearly.
    const double middle = start + (index + 0.5) * cell, half = std::max(std::abs(cell), 1.0) / 2;
    low = float(middle - half), high = float(middle + half), density = float(0.5 / half);
    first = int(std::clamp(std::floor(middle - half), 0.0, double(pixels)));
    last = int(std::clamp(std::ceil(middle + half), 0.0, double(pixels)));
  }
  float share(int pixel) const { return (std::min(high, pixel + 1.0f) - std::max(low, float(pixel))) * density; }
};

}  // namespace

std::array<double, 4> locate_person(std::uintptr_t address, int height, int width, int reach) {
  const Depth* frame = reinterpret_cast<const Depth*>(address);
  const int median = rough_median(frame, height, width);
  if (median == 0) return {};
  const int near = std::max(1, median - reach), far = median + reach;
  double count = 0, columns = 0, rows = 0, depths = 0;
  for (int y = 0; y < height; ++y) {
    const Depth* row = frame + std::size_t(y) * width;
    std::uint32_t row_count = 0, row_columns = 0, row_depths = 0;
    for (int x = 0; x < width; ++x) {
      const std::uint32_t inside = -std::uint32_t((row[x] >= near) & (row[x] <= far));
      row_count -= inside, row_columns += inside & x, row_depths += inside & row[x];
    }
    count += row_count, columns += row_columns, rows += double(row_count) * y, depths += row_depths;
  }
  if (count == 0) return {};
  return {columns / count, rows / count, depths / count, depths * depths / count};
}

void resample_depth(std::uintptr_t address, int height, int width, double left, double top, double cell_width,
                    double cell_height, float near, float far, float least_cover, float origin, float gain,
                    std::uintptr_t out_address, int rows, int columns) {
  const Depth* frame = reinterpret_cast<const Depth*>(address);
  float* out = reinterpret_cast<float*>(out_address);
  std::fill_n(out, std::size_t(rows) * columns, 0.0f);
  near = std::max(near, 0.5f);

  std::vector<Footprint> across;
  std::vector<float> shares;
  int first = width, last = 0;
  for (int column = 0; column < columns; ++column) {
    const Footprint& cell = across.emplace_back(left, cell_width, column, width);
    for (int x = cell.first; x < cell.last; ++x) shares.push_back(cell.share(x));
    first = std::min(first, cell.first), last = std::max(last, cell.last);
  }
  if (first >= last) return;

  std::vector<float> lines(2 * std::size_t(width));
  float* __restrict sums = lines.data();
  float* __restrict covers = sums + width;
  for (int row = 0; row < rows; ++row, out += columns) {
    const Footprint down(top, cell_height, row, height);
    if (down.first >= down.last) continue;
    std::fill(sums + first, sums + last, 0.0f);
    std::fill(covers + first, covers + last, 0.0f);
    for (int y = down.first; y < down.last; ++y) {
      const Depth* line = frame + std::size_t(y) * width;
      const float share = down.share(y);
      for (int x = first; x < last; ++x) {
        const float depth = line[x], weight = ((depth >= near) & (depth <= far)) ? share : 0.0f;
        sums[x] += weight * (origin - depth), covers[x] += weight;
      }
    }
    // Most of a row's cells lie to either side of the person.
    int begin = first, end = last;
    while (begin < end && covers[begin] == 0) ++begin;
    while (begin < end && covers[end - 1] == 0) --end;
    const float* share = shares.data();
    for (int column = 0; begin < end && column < columns; ++column) {
      if (across[column].last <= begin || across[column].first >= end) {
        share += across[column].last - across[column].first;
        continue;
      }
      float sum = 0, cover = 0;
      for (int x = across[column].first; x < across[column].last; ++x, ++share)
        sum += *share * sums[x], cover += *share * covers[x];
      if (cover > least_cover) out[column] = sum / cover * gain;
    }
  }
}

}  // namespace fastpose
