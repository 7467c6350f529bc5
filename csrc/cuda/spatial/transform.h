// A two-dimensional transform of real planes, done by one block.
//
// Real data needs no untangling: along x the convolution is negacyclic, which the padding makes as good as cyclic.
// A row f of length 2 L becomes the L complex numbers (f[x] + i f[x + L]) exp(i pi x / 2 L), and from there on
// the transform is a plain complex one. Each axis is a few in-place stages of butterflies held in registers. The
// forward stages decimate in frequency and the inverse ones undo them, so the bins are never put in order.
//
// A `resident` plane stays in shared memory. Any other passes through it in tiles of columns and of rows, and
// waits between the two in global scratch that belongs to the block.
#pragma once

#include "cuda/numbers.h"
#include "math/fft.h"

namespace fastpose::spatial {

// Of a bin or pixel in global memory. Added in 64 bits, constants fold into the instruction; in 32 bits each
// access costs four more.
using Offset = long long;

// Aligned, so that it moves in one instruction.
template <class T>
struct alignas(2 * sizeof(T)) Bin : fft::Complex<T> {
  Bin() = default;
  FASTPOSE_MATH Bin(fft::Complex<T> z) : fft::Complex<T>(z) {}
};

template <class T>
FASTPOSE_MATH fft::Complex<T> read(const Bin<T>& bin) {
  const Bin<T> copy = bin;
  return {copy.re, copy.im};
}

// The stages of one axis. Each splits runs of `length` points into `radix` runs of `stride`.
template <int... Rest>
struct Radices {
  static constexpr int length = 1, twiddles = 0;
};
template <int Radix, int... Rest>
struct Radices<Radix, Rest...> {
  using Next = Radices<Rest...>;
  static constexpr bool last = sizeof...(Rest) == 0;
  static constexpr int radix = Radix, stride = Next::length, length = radix * stride;
  static constexpr int twiddles = last ? 0 : length + Next::twiddles;
};

// Where a rectangle of pixels lies in the padded plane. Its column `Centre` is the plane's column 0.
template <int Top, int Rows, int Columns, int Centre, int Pitch>
struct Window {
  static constexpr int top = Top, rows = Rows, columns = Columns, centre = Centre, pitch = Pitch;
  static FASTPOSE_MATH bool has_row(int row) { return row >= Top && row < Top + Rows; }
};

// Count pixels of one column, Step rows apart, as far as `rows` reach. The first Sure of them always exist: they
// need no branch, and their instructions can interleave.
template <int Count, int Sure, int Step, int Pitch>
struct Batch {
  Offset first;
  int rows;

  template <class Act>
  FASTPOSE_MATH void operator()(bool wanted, Act act) const {
    if (!wanted) return;
#pragma unroll
    for (int i = 0; i < Count; ++i)
      if (i < Sure || i * Step < rows) act(i, first + i * Step * Pitch);
  }
};

// exp(i pi k / n). Rounding k / n would cost as much accuracy as the rest of the transform, hence the correction.
template <class T>
FASTPOSE_MATH fft::Complex<T> root(int k, int n) {
  const T inverse = 1 / T(n), turn = k * inverse;
  const T rest = fma(-turn, T(n), T(k)) * (inverse * T(3.141592653589793));
  T sine, cosine;
  sincospi(turn, &sine, &cosine);
  return {cosine - sine * rest, sine + cosine * rest};
}

template <class Config>
class Transform {
 public:
  using T = typename Config::T;
  using S = typename Config::Storage;
  using Z = fft::Complex<T>;
  using Down = typename Config::Down;
  using Across = typename Config::Across;
  static constexpr int height = Down::length, width = Across::length, bins = height * width;

  // `scratch` holds `bins` entries for this block alone, unless the plane is resident.
  FASTPOSE_MATH explicit Transform(Bin<T>* scratch) : scratch(scratch) {}

  // Call this once before anything else. It ends with a barrier.
  static FASTPOSE_MATH void fill_tables() {
#pragma unroll 1
    for (int i = threadIdx.x; i < table_entries; i += threads) {
      int k = i, n = 2 * width;
      if (i >= width + Down::twiddles) twiddle_angle<Across>(i - width - Down::twiddles, k, n);
      else if (i >= width) twiddle_angle<Down>(i - width, k, n);
      twists()[i] = root<T>(k, n);
    }
    __syncthreads();
  }

  // The three transforms below each end with a barrier. `given` points to the first pixel of a tensor that is
  // laid out like the window, or is null. `visit(offset, given[offset], value)` sees each pixel once, always in the
  // same thread. `load(bin)` and `store(bin, z)` likewise meet a bin always in the same thread.

  // The spectrum of what `visit` returns.
  template <class Window, class Visit, class Store>
  FASTPOSE_MATH void forward(const S* given, Visit visit, Store store) const {
    rows<Window, false, true>(given, visit);
    columns<Window, fft::forward>(store);
  }

  // The window's pixels of a spectrum, times `bins`.
  template <class Window, class Load, class Given, class Visit>
  FASTPOSE_MATH void inverse(Load load, Given given, Visit visit) const {
    columns<Window, fft::inverse>(load);
    rows<Window, true, false>(given, visit);
  }

  // Inverse, then forward on what `visit` makes of each pixel.
  template <class Window, class Load, class Visit, class Store>
  FASTPOSE_MATH void round_trip(Load load, const S* given, Visit visit, Store store) const {
    columns<Window, fft::inverse>(load);
    rows<Window, true, true>(given, visit);
    columns<Window, fft::forward>(store);
  }

  // Combines the threads' values in a fixed order, with `combine(i, a, b)` for value i. Only thread 0 gets the
  // result, and the block must pass another barrier before it calls this again.
  template <int Count, class Combine>
  static FASTPOSE_MATH void reduce(T (&values)[Count], Combine combine) {
    static_assert(Count * threads / 32 <= 2 * spare_entries);
    T* per_warp = reinterpret_cast<T*>(twists() + table_entries);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
#pragma unroll
      for (int bit = 16; bit > 0; bit /= 2)
        values[i] = combine(i, values[i], __shfl_xor_sync(whole_warp, values[i], bit));
      if (threadIdx.x % 32 == 0) per_warp[threadIdx.x / 32 * Count + i] = values[i];
    }
    __syncthreads();
    if (threadIdx.x > 0) return;
#pragma unroll
    for (int i = Count; i < threads / 32 * Count; ++i)
      values[i % Count] = combine(i % Count, values[i % Count], per_warp[i]);
  }

  static FASTPOSE_MATH T sum(T value) {
    T values[] = {value};
    reduce(values, [](int, T a, T b) { return a + b; });
    return values[0];
  }

 private:
  static constexpr int threads = Config::threads, tile_rows = Config::tile_rows, tile_columns = Config::tile_columns;
  static constexpr bool resident = Config::resident;
  // Lanes take neighbouring lines, so with an odd pitch neither axis has bank conflicts.
  static constexpr int pitch = width | 1, column_pitch = resident ? pitch : tile_columns;
  static constexpr int tile_entries =
      tile_rows * pitch > height * column_pitch ? tile_rows * pitch : height * column_pitch;
  static constexpr int table_entries = width + Down::twiddles + Across::twiddles, spare_entries = 48;
  static_assert((tile_entries + table_entries + spare_entries) * sizeof(Z) <= Config::shared_bytes);
  static_assert(!resident || (tile_rows == height && tile_columns == width));

  Bin<T>* scratch;

  static FASTPOSE_MATH Bin<T>* tile() { return shared_memory<Bin<T>>(); }
  static FASTPOSE_MATH Bin<T>* twists() { return tile() + tile_entries; }

  // Entry i of an axis's table is exp(i pi k / n).
  template <class Stages>
  static FASTPOSE_MATH void twiddle_angle(int i, int& k, int& n) {
    if constexpr (!Stages::last) {
      if (i < Stages::length) k = -2 * (i / Stages::radix) * (i % Stages::radix), n = Stages::length;
      else twiddle_angle<typename Stages::Next>(i - Stages::length, k, n);
    }
  }

  // One stage over `lines` lines of Length points. A butterfly writes the places that it read, each of which it
  // names as (line, position of its first point, distance from there).
  template <class Stages, int Length, int Sign, int MostLines, class Load, class Store>
  static FASTPOSE_MATH void stage(const Bin<T>* table, int lines, Load load, Store store) {
    constexpr int radix = Stages::radix, stride = Stages::stride;
    // Half a warp that straddled two butterflies would meet itself in the banks. Idle lanes are cheaper, if few.
    constexpr unsigned padded = ceil_div(MostLines, 16) * 16, lanes = 7 * padded <= 8 * MostLines ? padded : MostLines;
#pragma unroll 1
    for (unsigned item = threadIdx.x; item < lanes * (Length / radix); item += threads) {
      const int line = item % lanes, butterfly = item / lanes, phase = item / lanes % stride;
      if (line >= lines) continue;
      const int first = Stages::length == Length ? phase : (butterfly - phase) * radix + phase;
      const Bin<T>* twiddles = table + phase * radix;
      Z z[radix];
#pragma unroll
      for (int r = 0; r < radix; ++r) z[r] = load(line, first, r * stride);
      if constexpr (Sign == fft::forward) fft::dft<radix, Sign>(z);
#pragma unroll
      for (int r = 1; r < (Stages::last ? 1 : radix); ++r)
        z[r] = Sign == fft::forward ? z[r] * read(twiddles[r]) : times_conjugate(z[r], read(twiddles[r]));
      if constexpr (Sign == fft::inverse) fft::dft<radix, Sign>(z);
#pragma unroll
      for (int r = 0; r < radix; ++r) store(line, first, r * stride, z[r]);
    }
    __syncthreads();
  }

  // Every stage of one axis, from `load` to `store`. Between stages the points wait in `place(line, position)`.
  template <class Stages, int Length, int Sign, int MostLines, class Place, class Load, class Store>
  static FASTPOSE_MATH void pass(const Bin<T>* table, int lines, Place place, Load load, Store store) {
    if constexpr (Stages::last) {
      stage<Stages, Length, Sign, MostLines>(table, lines, load, store);
    } else {
      const auto take = [&](int line, int first, int ahead) { return read(*place(line, first + ahead)); };
      const auto put = [&](int line, int first, int ahead, Z z) { *place(line, first + ahead) = z; };
      const Bin<T>* next = table + Stages::length;
      if constexpr (Sign == fft::forward) {
        stage<Stages, Length, Sign, MostLines>(table, lines, load, put);
        pass<typename Stages::Next, Length, Sign, MostLines>(next, lines, place, take, store);
      } else {
        pass<typename Stages::Next, Length, Sign, MostLines>(next, lines, place, load, put);
        stage<Stages, Length, Sign, MostLines>(table, lines, take, store);
      }
    }
  }

  // Between the window's rows and the spectrum. The compiler drops the arithmetic for the other rows.
  template <class Window, int Sign, class Spectrum>
  FASTPOSE_MATH void columns(Spectrum spectrum) const {
#pragma unroll 1
    for (int left = 0; left < width; left += tile_columns) {
      const int lines = min(tile_columns, width - left);
      const auto place = [](int x, int y) { return tile() + y * column_pitch + x; };
      const auto bin = [&](int x, int y, int ahead) { return Offset(y * width + left + x) + ahead * width; };
      const auto plane = [&](int x, int y, int ahead) {
        return resident ? place(x, y + ahead) : scratch + bin(x, y, ahead);
      };
      if constexpr (Sign == fft::forward) {
        pass<Down, height, Sign, tile_columns>(
            twists() + width, lines, place,
            [&](int x, int y, int ahead) { return Window::has_row(y + ahead) ? read(*plane(x, y, ahead)) : Z{}; },
            [&](int x, int y, int ahead, Z z) { spectrum(bin(x, y, ahead), z); });
      } else {
        pass<Down, height, Sign, tile_columns>(
            twists() + width, lines, place, [&](int x, int y, int ahead) { return spectrum(bin(x, y, ahead)); },
            [&](int x, int y, int ahead, Z z) {
              if (Window::has_row(y + ahead)) *plane(x, y, ahead) = z;
            });
      }
    }
  }

  template <int Sign, int MostLines>
  static FASTPOSE_MATH void along_rows(Bin<T>* rows, int lines) {
    const auto place = [&](int y, int x) { return rows + y * pitch + x; };
    pass<Across, width, Sign, MostLines>(
        twists() + width + Down::twiddles, lines, place,
        [&](int y, int x, int ahead) { return read(*place(y, x + ahead)); },
        [&](int y, int x, int ahead, Z z) { *place(y, x + ahead) = z; });
  }

  template <class Window, bool Inverse, bool Forward, class Given, class Visit>
  FASTPOSE_MATH void rows(Given given, Visit visit) const {
    constexpr int most = tile_rows < Window::rows ? tile_rows : Window::rows;
#pragma unroll 1
    for (int top = 0; top < Window::rows; top += most) {
      const int lines = min(most, Window::rows - top);
      Bin<T>* rows = tile() + (resident ? Window::top * pitch : 0);
      if constexpr (Inverse && !resident) exchange<true>(Window::top + top, lines);
      if constexpr (Inverse) along_rows<fft::inverse, most>(rows, lines);
      visit_pixels<Window, Inverse, Forward, most>(rows, top, lines, given, visit);
      if constexpr (Forward) along_rows<fft::forward, most>(rows, lines);
      if constexpr (Forward && !resident) exchange<false>(Window::top + top, lines);
    }
  }

  // Copies rows from scratch into the tile, or back.
  template <bool In>
  FASTPOSE_MATH void exchange(int top, unsigned lines) const {
    Bin<T>* waiting = scratch + top * width;
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < lines * width; i += threads) {
      Bin<T>* near = tile() + i + i / width * (pitch - width);
      if constexpr (In) copy_async<sizeof(Z)>(near, waiting + i);
      else waiting[i] = *near;
    }
    if constexpr (In) commit_copies(), wait_for_copies<0>();
    __syncthreads();
  }

  static FASTPOSE_MATH constexpr int last_batch(int lines, int step, int batch) {
    return lines / step - (ceil_div(lines, step * batch) - 1) * batch;
  }

  // Shows `visit` the pixels of some rows. A thread keeps to one column, so that its addresses are constant
  // offsets and a warp's are coalesced.
  template <class Window, bool Inverse, bool Forward, int MostLines, class Given, class Visit>
  static FASTPOSE_MATH void visit_pixels(Bin<T>* rows, int top, int lines, Given given, Visit visit) {
    // A column's imaginary part is the pixel `width` to its right, or minus the one `width` to its left.
    constexpr int shift = Window::centre > 0 ? -width : width, sign = Window::centre > 0 ? -1 : 1;
    constexpr int right = Window::columns - Window::centre;
    constexpr int lanes = ceil_div(width, ceil_div(width, threads)), step = threads / lanes;
    constexpr int turns = ceil_div(MostLines, step), batch = ceil_div(turns, ceil_div(turns, 32 / sizeof(T)));
    constexpr int whole = last_batch(MostLines, step, batch),
                  last = last_batch((Window::rows - 1) % MostLines + 1, step, batch);
    constexpr int sure = whole < last ? whole : last;
#pragma unroll 1
    for (int x = threadIdx.x < step * lanes ? threadIdx.x % lanes : width; x < width; x += lanes) {
      const bool has_re = right >= width || x < right;
      const bool has_im = Window::centre > 0 ? x >= width - Window::centre : right > width && x < right - width;
      const Z twist = read(twists()[x]);
#pragma unroll 1
      for (int y = threadIdx.x / lanes; y < lines; y += batch * step) {
        Bin<T>* place = rows + y * pitch + x;
        const Batch<batch, sure, step, Window::pitch> each{(top + y) * Window::pitch + Window::centre + x, lines - y};
        // All of a batch's loads are under way before the first is needed.
        S at_re[batch] = {}, at_im[batch] = {};
        if constexpr (!same_type<Given, decltype(nullptr)>) {
          each(has_re, [&](int i, Offset offset) { at_re[i] = given[offset]; });
          each(has_im, [&](int i, Offset offset) { at_im[i] = given[offset + shift]; });
        }
        Z before[batch] = {}, after[batch] = {};
        each(Inverse, [&](int i, Offset) { before[i] = times_conjugate(read(place[i * step * pitch]), twist); });
        if constexpr (Forward) {
          each(has_re, [&](int i, Offset offset) { after[i].re = visit(offset, at_re[i], before[i].re); });
          each(has_im, [&](int i, Offset offset) {
            after[i].im = sign * visit(offset + shift, at_im[i], sign * before[i].im);
          });
          each(true, [&](int i, Offset) { place[i * step * pitch] = after[i] * twist; });
        } else {
          each(has_re, [&](int i, Offset offset) { visit(offset, at_re[i], before[i].re); });
          each(has_im, [&](int i, Offset offset) { visit(offset + shift, at_im[i], sign * before[i].im); });
        }
      }
    }
    __syncthreads();
  }
};

}  // namespace fastpose::spatial
