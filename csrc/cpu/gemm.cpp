#include "cpu/gemm.h"

#include <algorithm>
#include <array>

#include "cpu/bfloat16.h"

namespace fastpose {
namespace {

// A tile of C lives in registers. B is packed in blocks, a tile wide, that stay in cache while all rows of A pass.
constexpr int tile_rows = 6, tile_vectors = vector_registers == 32 ? 4 : 2;
constexpr Index block_depth = 256;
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

// With Pairs, each number of A and B holds two terms in bfloat16.
template <class T, bool Pairs, int Rows, int Vectors>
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
      for (int v = 0; v < Vectors; ++v) {
        if constexpr (Pairs) add_pair_products(sum[chain][i][v], left, right[v]);
        else sum[chain][i][v] += left * right[v];
      }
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

template <class T, bool Pairs, std::size_t... I>
constexpr auto tile_table(std::index_sequence<I...>) {
  return std::array{multiply_tile<T, Pairs, I / tile_vectors + 1, I % tile_vectors + 1>...};
}
template <class T, bool Pairs>
constexpr auto tile_kernels = tile_table<T, Pairs>(std::make_index_sequence<tile_rows * tile_vectors>{});

// Rows [k, k + depth) and columns [column, column + width) of B, padded with zeros to whole vectors.
struct Block {
  Index k, depth, column, width;
};

// The next vector along a line of which `count` terms remain.
template <bool Pairs, class T>
FASTPOSE_MATH Vector<T> load_terms(const T* from, Index count) {
  const Vector<T> first = load(from, std::min<Index>(count, lanes<T>));
  if constexpr (Pairs)
    return pair_along(first, load(from + lanes<T>, std::clamp<Index>(count - lanes<T>, 0, lanes<T>)));
  return first;
}

template <bool Pairs, class T>
void pack_rows(const Lines<T>& source, Block block, T* to, Index stride) {
  for (Index k = 0; k < block.depth; k += 1 + Pairs, to += stride) {
    const T* from = source.line(block.k + k) + block.column;
    const T* second = Pairs && k + 1 < block.depth ? source.line(block.k + k + 1) + block.column : nullptr;
    for (Index j = 0; j < block.width; j += lanes<T>) {
      const int count = std::min<Index>(lanes<T>, block.width - j);
      __builtin_prefetch(from + j + block_width<T>, 0, 2);
      Vector<T> terms = load(from + j, count);
      if constexpr (Pairs) terms = pair_across(terms, second ? load(second + j, count) : Vector<T>{});
      store(to + j, terms);
    }
  }
}

template <bool Pairs, class T>
void pack_columns(const Lines<T>& source, Block block, T* to, Index stride) {
  constexpr int n = lanes<T>, terms = 1 + Pairs;
  for (Index j = 0; j < block.width; j += n) {
    // Columns past the edge repeat the last one; their products are never stored.
    const T* from[n];
    for (int i = 0; i < n; ++i) from[i] = source.line(block.column + std::min(j + i, block.width - 1)) + block.k;
    const auto turn = [&](Index k, int count) __attribute__((always_inline)) {
      Vector<T> square[n];
#pragma GCC unroll 16
      for (int i = 0; i < n; ++i) square[i] = load_terms<Pairs>(from[i] + k, count);
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < n; ++i)
        if (i * terms < count) store(to + (k / terms + i) * stride + j, square[i]);
    };
    Index k = 0;
    for (; k + n * terms <= block.depth; k += n * terms) turn(k, n * terms);
    if (k < block.depth) turn(k, block.depth - k);
  }
}

// A, which is contiguous along one axis or the other, is paired this many rows at a time.
constexpr Index paired_rows = 192;
template <class T>
constexpr Index paired_size = padded<T>(paired_rows) * padded<T>(block_depth);

template <class T>
Left<T> pair_left(Left<T> a, Index rows, Index depth, T* to) {
  if (a.depth_stride != 1) {
    pack_rows<true>(Lines<T>{a.data, a.depth_stride}, {0, depth, 0, rows}, to, padded<T>(paired_rows));
    return {to, 1, padded<T>(paired_rows)};
  }
  for (Index i = 0; i < rows; ++i)
    for (Index k = 0; k < depth; k += 2 * lanes<T>)
      store(to + i * padded<T>(block_depth) + k / 2, load_terms<true>(a.data + i * a.row_stride + k, depth - k));
  return {to, padded<T>(block_depth)};
}

template <class T>
constexpr bool can_pair = builds_bfloat16_products && std::is_same_v<T, float>;

// Dot products with B's columns where they lie: the way to use weights that few rows meet. A tile has one sum for
// each lane, Rows of A by the rest of B.
template <int Rows, class T>
void dot_tile(const Lines<T>& b, Index depth, Index column, int width, Left<T> a, T* c, Index c_stride, bool accumulate,
              const T* upcoming) {
  constexpr int n = lanes<T>, across = n / Rows, together = std::min(across, 4);
  Vector<T> sums[n];
  for (int first = 0; first < across; first += together) {
    const T* from[together];
    for (int j = 0; j < together; ++j) from[j] = b.line(column + std::min(first + j, width - 1));
    Vector<T> sum[Rows][together] = {};
    const auto add_terms = [&](Index k, int terms) __attribute__((always_inline)) {
      if constexpr (Rows > 1) __builtin_prefetch(upcoming + k, 0, 2);
#pragma GCC unroll 4
      for (int j = 0; j < together; ++j) {
        const Vector<T> right = load(from[j] + k, terms);
#pragma GCC unroll 4
        for (int i = 0; i < Rows; ++i) sum[i][j] += load(a.data + i * a.row_stride + k, terms) * right;
      }
    };
    Index k = 0;
    for (; k + n <= depth; k += n) add_terms(k, n);
    if (k < depth) add_terms(k, depth - k);
#pragma GCC unroll 16
    for (int s = 0; s < Rows * together; ++s)
      sums[s / together * across + first + s % together] = sum[s / together][s % together];
  }
  T totals[n];
  store(totals, sum_rows(sums));
#pragma GCC unroll 4
  for (int i = 0; i < Rows; ++i, c += c_stride) {
    if (width == across && !accumulate) std::copy_n(totals + i * across, across, c);
    else
      for (int j = 0; j < width; ++j) c[j] = totals[i * across + j] + (accumulate ? c[j] : 0);
  }
}

// Narrower vectors give a tile too few sums to keep up with a packed product.
template <class T>
constexpr int dot_rows = lanes<T> == 16 ? 4 : 1;

template <class T>
void dot_columns(const Lines<T>& b, Index depth, Index columns, Left<T> a, Index rows, T* c, Index c_stride,
                 bool accumulate) {
  constexpr int n = lanes<T>, tall = dot_rows<T>, narrow = n / tall;
  const auto from = [&](Index row) { return Left<T>{a.data + row * a.row_stride, a.row_stride}; };
  for (Index start = 0; start < columns; start += n) {
    const Index end = std::min(start + n, columns), in_tiles = rows / tall * tall;
    for (Index column = start; column < end; column += narrow)
      for (Index row = 0; row < in_tiles; row += tall) {
        const T* upcoming = b.line(std::min(column + narrow + row / tall % narrow, columns - 1));
        dot_tile<tall>(b, depth, column, std::min<Index>(narrow, end - column), from(row), c + row * c_stride + column,
                       c_stride, accumulate, upcoming);
      }
    for (Index row = in_tiles; row < rows; ++row)
      dot_tile<1>(b, depth, start, end - start, from(row), c + row * c_stride + start, c_stride, accumulate, b.data);
  }
}

// The same for B's rows, which are scaled and added up, several to each pass over C.
template <class T>
void add_rows(const Lines<T>& b, Index depth, Index columns, Left<T> a, Index rows, T* c, Index c_stride,
              bool accumulate) {
  constexpr int together = 8;
  for (Index k = 0; k < depth; k += together) {
    const int terms = std::min<Index>(together, depth - k);
    const T* from[together];
    for (int i = 0; i < terms; ++i) from[i] = b.line(k + i);
    for (Index row = 0; row < rows; ++row) {
      Vector<T> factor[together] = {};
      for (int i = 0; i < terms; ++i) factor[i] = splat(a.data[row * a.row_stride + (k + i) * a.depth_stride]);
      for (Index j = 0; j < columns; j += lanes<T>) {
        const int count = std::min<Index>(lanes<T>, columns - j);
        Vector<T> sum{};
#pragma GCC unroll 8
        for (int i = 0; i < together; ++i)
          if (i < terms) sum += factor[i] * load(from[i] + j, count);
        T* to = c + row * c_stride + j;
        store(to, accumulate || k > 0 ? sum + load(to, count) : sum, count);
      }
    }
  }
}

}  // namespace

template <class T>
typename Right<T>::Storage Right<T>::storage_for(bool may_dot, Index depth, Index products, Index rows) {
  // Adding up a dot product's lanes costs more, the shorter it is.
  const bool dots_repay = may_dot && dot_rows<T> > 1 && products == 1 && rows <= std::min<Index>(depth / 12, 28);
  if (rows <= 4 || dots_repay) return Storage::none;
  return products > 1 ? Storage::whole : Storage::one_block;
}

template <class T>
Right<T>::Right(Lines<T> source, Index depth, Index columns, Index products, Index rows, bool allows_bfloat16)
    : source_(source),
      depth_(depth),
      columns_(columns),
      storage_(storage_for(source.transposed && !allows_bfloat16, depth, products, rows)),
      // Rounding A repays only where each of its numbers meets many of B's.
      pairs_(can_pair<T> && allows_bfloat16 && depth * columns >= 4096 && rows >= 16 && has_bfloat16_products()),
      memory_(sizeof(T) * (storage_ == Storage::whole       ? ceil_div(depth, 1 + pairs_) * round_up(columns, lanes<T>)
                           : storage_ == Storage::one_block ? block_depth * block_width<T>
                                                            : 0)),
      paired_rows_(sizeof(T) * pairs_ * paired_size<T>),
      blocks_(memory_.as<T>()) {}

template <class T>
Right<T>::Right(Lines<T> source, Index depth, Index columns, bool allows_bfloat16)
    : Right(source, depth, columns, INT32_MAX, INT32_MAX, allows_bfloat16) {
  pairs_ ? multiply_packed<can_pair<T>>({}, 0, nullptr, 0, false) : multiply_packed<false>({}, 0, nullptr, 0, false);
}

template <class T>
Right<T>::Right(const Right& kept, Borrow)
    : source_(kept.source_),
      depth_(kept.depth_),
      columns_(kept.columns_),
      storage_(Storage::whole),
      pairs_(kept.pairs_),
      memory_(0),
      paired_rows_(sizeof(T) * pairs_ * paired_size<T>),
      blocks_(kept.blocks_),
      packed_(true) {}

template <class T>
void Right<T>::multiply(Left<T> a, Index rows, T* c, Index c_stride, bool accumulate) {
  if (rows == 0) return;
  if (storage_ == Storage::none)
    return (source_.transposed ? dot_columns<T> : add_rows<T>)(source_, depth_, columns_, a, rows, c, c_stride,
                                                               accumulate);
  if (!pairs_) return multiply_packed<false>(a, rows, c, c_stride, accumulate);
  for (Index row = 0; row < rows; row += paired_rows)
    multiply_packed<can_pair<T>>({a.data + row * a.row_stride, a.row_stride, a.depth_stride},
                                 std::min(paired_rows, rows - row), c + row * c_stride, c_stride, accumulate);
}

template <class T>
template <bool Pairs>
void Right<T>::multiply_packed(Left<T> a, Index rows, T* c, Index c_stride, bool accumulate) {
  constexpr Index terms = 1 + Pairs, block_terms = block_depth * terms;
  const bool whole = storage_ == Storage::whole;
  const Index across = ceil_div(columns_, block_width<T>), down = ceil_div(depth_, block_terms);
  const Index padded_columns = round_up(columns_, lanes<T>);
  const Index tiles = ceil_div(rows, tile_rows), short_tile = tiles ? rows / tiles : 0,
              tall_tiles = rows - short_tile * tiles;
  for (Index i = 0; i < down; ++i) {
    const Index k = (backwards_ ? down - 1 - i : i) * block_terms, count = std::min(block_terms, depth_ - k);
    const Index depth = ceil_div(count, terms);
    Left<T> left{a.data + k * a.depth_stride, a.row_stride, a.depth_stride};
    if constexpr (Pairs) left = pair_left(left, rows, count, paired_rows_.template as<T>());
    for (Index j = 0; j < across; ++j) {
      const Index column = (backwards_ ? across - 1 - j : j) * block_width<T>;
      const Block block{k, count, column, std::min(block_width<T>, columns_ - column)};
      const int vectors = ceil_div(block.width, lanes<T>);
      T* b = blocks_ + (whole ? k / terms * padded_columns + column * depth : 0);
      if (!packed_)
        (source_.transposed ? pack_columns<Pairs, T> : pack_rows<Pairs, T>)(source_, block, b, vectors * lanes<T>);

      const Index block_bytes = depth * tile_vectors * vector_bytes;
      const char* next = reinterpret_cast<const char*>(b) + (!packed_ ? 0 : backwards_ ? -block_bytes : block_bytes);
      Tile<T> tile{
          left, b, next, c + column, c_stride, depth, int(block.width - (vectors - 1) * lanes<T>), accumulate || i > 0};
      for (Index t = 0; t < tiles; ++t) {
        const Index height = short_tile + (t < tall_tiles);
        tile_kernels<T, Pairs>[(height - 1) * tile_vectors + vectors - 1](tile);
        tile.a.data += height * left.row_stride, tile.c += height * c_stride;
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
