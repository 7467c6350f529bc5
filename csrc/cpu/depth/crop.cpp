#include "cpu/depth/crop.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <vector>

#include "cpu/storage.h"

namespace fastpose {
namespace {

using storage::Floats, storage::Integers, storage::lanes_within;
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
  near = std::max(near, 0.5f);
  std::vector<Footprint> across;
  across.reserve(columns);
  int first = width, last = 0;
  for (int column = 0; column < columns; ++column) {
    const Footprint& cell = across.emplace_back(left, cell_width, column, width);
    first = std::min(first, cell.first), last = std::max(last, cell.last);
  }

  // A band has a row of cells for each lane. Its sums down the frame are transposed, so that those across it are
  // vectors too.
  constexpr int n = lanes<float>;
  const Index span = round_up(std::max(last - first, 0), n);
  std::vector<Floats> lines(2 * span);
  Floats *const sums = lines.data(), *const covers = sums + span;
  for (int band = 0; band < rows; band += n) {
    const int band_rows = lanes_within(rows - band);
    for (int row = 0; row < band_rows; ++row) {
      const Footprint down(top, cell_height, band + row, height);
      for (int x = 0; x < last - first; x += n) {
        Floats sum{}, cover{};
        for (int y = down.first; y < down.last; ++y) {
          const auto pixels =
              storage::load_widened(frame + std::size_t(y) * width + first + x, lanes_within(last - first - x));
          const Floats depth = __builtin_convertvector((Integers)pixels, Floats);
          const Floats weight = depth >= near ? (depth <= far ? splat(down.share(y)) : Floats{}) : Floats{};
          sum += weight * (origin - depth), cover += weight;
        }
        sums[x + row] = sum, covers[x + row] = cover;
      }
    }
    for (Index x = 0; x < 2 * span; x += n) transpose(&lines[x]);
    for (int start = 0; start < columns; start += n) {
      const int count = lanes_within(columns - start);
      Floats cells[n] = {};
      for (int i = 0; i < count; ++i) {
        const Footprint& cell = across[start + i];
        Floats sum{}, cover{};
        for (int x = cell.first; x < cell.last; ++x)
          sum += cell.share(x) * sums[x - first], cover += cell.share(x) * covers[x - first];
        cells[i] = cover > least_cover ? sum / cover * gain : Floats{};
      }
      transpose(cells);
      for (int row = 0; row < band_rows; ++row)
        store(out + std::size_t(band + row) * columns + start, cells[row], count);
    }
  }
}

}  // namespace fastpose
