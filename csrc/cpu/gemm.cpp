#include "cpu/gemm.h"

#include <algorithm>
#include <array>

namespace fastpose {
namespace {

// A tile of C lives in registers. B is packed in blocks, a tile wide, that stay in cache while all rows of A pass.
constexpr int tile_rows = 6, tile_vectors = vector_registers == 32 ? 4 : 2;
#ifndef KC
#define KC 128
#endif
constexpr Index block_depth = KC * 256 / (tile_vectors * vector_bytes) > 256 ? 256 : KC;
template <class T>
constexpr Index block_width = tile_vectors * lanes<T>;

template <class T>
struct Tile {
  Left<T> a;
  const T* b;
  const char* upcoming;  // `depth` cache lines to fetch meanwhile
  T* c;
  Index c_stride, depth;
  int last_lanes;
  bool accumulate;
};

template <class T, int Rows, int Vectors>
void multiply_tile(const Tile<T>& tile) {
  using V = Vector<T>;
  // A small tile sums alternate terms apart, to keep enough multiplications in flight.
  constexpr int chains = Rows * Vectors <= 2 ? 4 : Rows * Vectors <= 4 ? 2 : 1;
  V sum[chains][Rows][Vectors] = {};
  const T *a = tile.a.data, *b = tile.b;
  const Index row_stride = tile.a.row_stride, depth_stride = tile.a.depth_stride;
  const char* upcoming = tile.upcoming;
  const auto add_term = [&](int chain) __attribute__((always_inline)) {
    V right[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * lanes<T>);
    if constexpr (Rows > 2) __builtin_prefetch(upcoming, 0, 2), upcoming += 64;
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i) {
      const V left = splat(a[i * row_stride]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sum[chain][i][v] += left * right[v];
    }
    a += depth_stride, b += Vectors * lanes<T>;
  };
  if constexpr (Rows > 2)
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i)
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) __builtin_prefetch(tile.c + i * tile.c_stride + v * lanes<T>, 1);
  Index remaining = tile.depth;
  for (; remaining >= chains; remaining -= chains)
#pragma GCC unroll 4
    for (int chain = 0; chain < chains; ++chain) add_term(chain);
  for (; remaining > 0; --remaining) add_term(0);

  T* const c = tile.c;
  const Index c_stride = tile.c_stride;
  const int last_lanes = tile.last_lanes;
  const bool accumulate = tile.accumulate;
#pragma GCC unroll 6
  for (int i = 0; i < Rows; ++i)
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      V total = sum[0][i][v];
#pragma GCC unroll 4
      for (int chain = 1; chain < chains; ++chain) total += sum[chain][i][v];
      T* to = c + i * c_stride + v * lanes<T>;
      const int count = v + 1 < Vectors ? lanes<T> : last_lanes;
      store(to, accumulate ? total + load(to, count) : total, count);
    }
}

template <class T, std::size_t... I>
constexpr auto tile_table(std::index_sequence<I...>) {
  return std::array{multiply_tile<T, I / tile_vectors + 1, I % tile_vectors + 1>...};
}
template <class T>
constexpr auto tile_kernels = tile_table<T>(std::make_index_sequence<tile_rows * tile_vectors>{});

// Rows [k, k + depth) and columns [column, column + width) of B, padded with zeros to whole vectors.
struct Block {
  Index k, depth, column, width;
};

template <class T>
void pack_rows(const Lines<T>& source, Block block, T* to) {
  for (Index k = 0; k < block.depth; ++k) {
    const T* from = source.line(block.k + k) + block.column;
    for (Index j = 0; j < block.width; j += lanes<T>, to += lanes<T>) {
      __builtin_prefetch(from + j + block_width<T>, 0, 2);
      store(to, load(from + j, std::min<Index>(lanes<T>, block.width - j)));
    }
  }
}

template <class T>
void pack_columns(const Lines<T>& source, Block block, T* to) {
  constexpr int n = lanes<T>;
  const Index stride = round_up(block.width, n);
  for (Index j = 0; j < block.width; j += n) {
    // Columns past the edge repeat the last one; their products are never stored.
    const T* from[n];
    for (int i = 0; i < n; ++i) from[i] = source.line(block.column + std::min(j + i, block.width - 1)) + block.k;
    const auto turn = [&](Index k, int count) __attribute__((always_inline)) {
      Vector<T> square[n];
#pragma GCC unroll 16
      for (int i = 0; i < n; ++i) square[i] = load(from[i] + k, count);
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < n; ++i)
        if (i < count) store(to + (k + i) * stride + j, square[i]);
    };
    Index k = 0;
    for (; k + n <= block.depth; k += n) turn(k, n);
    if (k < block.depth) turn(k, block.depth - k);
  }
}

// Dot products with B's columns where they lie: the way to use weights that are needed only once or twice.
template <class T>
void multiply_unpacked(const Lines<T>& b, Index depth, Index columns, Left<T> a, Index rows, T* c, Index c_stride,
                       bool accumulate) {
  constexpr int n = lanes<T>, together = std::min(n, 4);
  const Index whole = depth / n * n;
  for (Index column = 0; column < columns; column += n) {
    const int count = std::min<Index>(n, columns - column);
    const T* from[n];
    for (int i = 0; i < n; ++i) from[i] = b.line(column + std::min(i, count - 1));
    for (Index row = 0; row < rows; ++row) {
      const T* left = a.data + row * a.row_stride;
      Vector<T> sums[n];
      for (int first = 0; first < n; first += together) {
        Vector<T> sum[together] = {};
        const auto add_terms = [&](Index k, int terms) __attribute__((always_inline)) {
#pragma GCC unroll 4
          for (int i = 0; i < together; ++i) sum[i] += load(left + k, terms) * load(from[first + i] + k, terms);
        };
        for (Index k = 0; k < whole; k += n) add_terms(k, n);
        if (whole < depth) add_terms(whole, depth - whole);
        std::copy_n(sum, together, sums + first);
      }
      T* to = c + row * c_stride + column;
      const Vector<T> total = sum_rows(sums);
      store(to, accumulate ? total + load(to, count) : total, count);
    }
  }
}

}  // namespace

template <class T>
typename Right<T>::Storage Right<T>::storage_for(const Lines<T>& source, Index products, Index rows) {
  if (source.transposed && rows <= 4) return Storage::none;
  return products > 1 ? Storage::whole : Storage::one_block;
}

template <class T>
Right<T>::Right(Lines<T> source, Index depth, Index columns, Index products, Index rows)
    : source_(source),
      depth_(depth),
      columns_(columns),
      storage_(storage_for(source, products, rows)),
      blocks_(sizeof(T) * (storage_ == Storage::whole       ? depth * round_up(columns, lanes<T>)
                           : storage_ == Storage::one_block ? block_depth * block_width<T>
                                                            : 0)) {}

template <class T>
void Right<T>::multiply(Left<T> a, Index rows, T* c, Index c_stride, bool accumulate) {
  if (rows == 0) return;
  if (storage_ == Storage::none) return multiply_unpacked(source_, depth_, columns_, a, rows, c, c_stride, accumulate);

  const bool whole = storage_ == Storage::whole;
  const Index across = ceil_div(columns_, block_width<T>), down = ceil_div(depth_, block_depth);
  const Index padded_columns = round_up(columns_, lanes<T>);
  const Index tiles = ceil_div(rows, tile_rows), short_tile = rows / tiles, tall_tiles = rows % tiles;
  for (Index i = 0; i < down; ++i) {
    const Index k = (backwards_ ? down - 1 - i : i) * block_depth, depth = std::min(block_depth, depth_ - k);
    for (Index j = 0; j < across; ++j) {
      const Index column = (backwards_ ? across - 1 - j : j) * block_width<T>;
      const Block block{k, depth, column, std::min(block_width<T>, columns_ - column)};
      T* b = blocks_.template as<T>() + (whole ? k * padded_columns + column * depth : 0);
      if (!packed_) (source_.transposed ? pack_columns<T> : pack_rows<T>)(source_, block, b);

      const int vectors = ceil_div(block.width, lanes<T>);
      const Index block_bytes = depth * tile_vectors * vector_bytes;
      const char* next = reinterpret_cast<const char*>(b) + (!packed_ ? 0 : backwards_ ? -block_bytes : block_bytes);
      Tile<T> tile{{a.data + k * a.depth_stride, a.row_stride, a.depth_stride},
                   b, next, c + column, c_stride, depth,
                   int(block.width - (vectors - 1) * lanes<T>), accumulate || i > 0};
      for (Index t = 0; t < tiles; ++t) {
        const Index height = short_tile + (t < tall_tiles);
        tile_kernels<T>[(height - 1) * tile_vectors + vectors - 1](tile);
        tile.a.data += height * a.row_stride, tile.c += height * c_stride;
        if (tile.upcoming + depth * 64 < next + block_bytes) tile.upcoming += depth * 64;
      }
    }
  }
  packed_ = whole;
  // Starting where the last product ended finds those blocks still in cache, even if all of B does not fit.
  backwards_ = whole && !backwards_;
}

template class Right<float>;
template class Right<double>;

}  // namespace fastpose
