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
  static FASTPOSE_MATH bool has_row(unsigned row) { return int(row) >= Top && int(row) < Top + Rows; }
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

  // Combines two values from each thread, in a fixed order. Only thread 0 gets the result, and the block must
  // pass another barrier before it calls this again.
  template <class Combine>
  static FASTPOSE_MATH Z reduce(Z z, Combine combine) {
#pragma unroll
    for (int bit = 16; bit > 0; bit /= 2)
      z = combine(z, Z{__shfl_xor_sync(whole_warp, z.re, bit), __shfl_xor_sync(whole_warp, z.im, bit)});
    Bin<T>* per_warp = twists() + table_entries;
    if (threadIdx.x % 32 == 0) per_warp[threadIdx.x / 32] = z;
    __syncthreads();
    if (threadIdx.x == 0)
#pragma unroll
      for (int warp = 1; warp < threads / 32; ++warp) z = combine(z, read(per_warp[warp]));
    return z;
  }

  static FASTPOSE_MATH T sum(T value) {
    return reduce({value, 0}, [](Z a, Z b) { return Z{a.re + b.re, 0}; }).re;
  }

 private:
  static constexpr int threads = Config::threads, tile_rows = Config::tile_rows, tile_columns = Config::tile_columns;
  static constexpr bool resident = Config::resident;
  // Lanes take neighbouring lines, so with an odd pitch neither axis has bank conflicts.
  static constexpr int pitch = width | 1, column_pitch = resident ? pitch : tile_columns;
  static constexpr int tile_entries =
      tile_rows * pitch > height * column_pitch ? tile_rows * pitch : height * column_pitch;
  static constexpr int table_entries = width + Down::twiddles + Across::twiddles;
  static_assert((tile_entries + table_entries + threads / 32) * sizeof(Z) <= Config::shared_bytes);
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

  // One stage over `lines` lines of Length points. It reads and writes the same places, so it needs no barrier.
  template <class Stages, int Length, int Sign, int MostLines, class Load, class Store>
  static FASTPOSE_MATH void stage(const Bin<T>* table, unsigned lines, Load load, Store store) {
    constexpr unsigned radix = Stages::radix, stride = Stages::stride;
    // Half a warp that straddled two butterflies would meet itself in the banks. Idle lanes are cheaper, if few.
    constexpr unsigned padded = ceil_div(MostLines, 16) * 16, lanes = 7 * padded <= 8 * MostLines ? padded : MostLines;
#pragma unroll 1
    for (unsigned item = threadIdx.x; item < lanes * (Length / radix); item += threads) {
      const unsigned line = item % lanes, butterfly = item / lanes;
      if (line >= lines) continue;
      const unsigned phase = butterfly % stride;
      const unsigned first = Stages::length == Length ? phase : (butterfly - phase) * radix + phase;
      const Bin<T>* twiddles = table + phase * radix;
      Z z[radix];
#pragma unroll
      for (unsigned r = 0; r < radix; ++r) z[r] = load(line, first + r * stride);
      if constexpr (Sign == fft::forward) fft::dft<radix, Sign>(z);
      if constexpr (!Stages::last)
#pragma unroll
        for (unsigned r = 1; r < radix; ++r)
          z[r] = Sign == fft::forward ? z[r] * read(twiddles[r]) : times_conjugate(z[r], read(twiddles[r]));
      if constexpr (Sign == fft::inverse) fft::dft<radix, Sign>(z);
#pragma unroll
      for (unsigned r = 0; r < radix; ++r) store(line, first + r * stride, z[r]);
    }
    __syncthreads();
  }

  // Every stage of one axis, from `load` to `store`. Between stages the points wait in `place(line, position)`.
  template <class Stages, int Length, int Sign, int MostLines, class Place, class Load, class Store>
  static FASTPOSE_MATH void pass(const Bin<T>* table, int lines, Place place, Load load, Store store) {
    if constexpr (Stages::last) {
      stage<Stages, Length, Sign, MostLines>(table, lines, load, store);
    } else {
      const auto take = [&](int line, int position) { return read(*place(line, position)); };
      const auto put = [&](int line, int position, Z z) { *place(line, position) = z; };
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
      const auto plane = [&](int x, int y) { return resident ? place(x, y) : scratch + y * width + left + x; };
      if constexpr (Sign == fft::forward) {
        pass<Down, height, Sign, tile_columns>(
            twists() + width, lines, place, [&](int x, int y) { return Window::has_row(y) ? read(*plane(x, y)) : Z{}; },
            [&](int x, int y, Z z) { spectrum(y * width + left + x, z); });
      } else {
        pass<Down, height, Sign, tile_columns>(
            twists() + width, lines, place, [&](int x, int y) { return spectrum(y * width + left + x); },
            [&](int x, int y, Z z) {
              if (Window::has_row(y)) *plane(x, y) = z;
            });
      }
    }
  }

  template <int Sign, int MostLines>
  static FASTPOSE_MATH void along_rows(Bin<T>* rows, int lines) {
    const auto place = [&](int y, int x) { return rows + y * pitch + x; };
    pass<Across, width, Sign, MostLines>(
        twists() + width + Down::twiddles, lines, place, [&](int y, int x) { return read(*place(y, x)); },
        [&](int y, int x, Z z) { *place(y, x) = z; });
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
      pixels<Window, Inverse, Forward>(rows, top, lines, given, visit);
      if constexpr (Forward) along_rows<fft::forward, most>(rows, lines);
      if constexpr (Forward && !resident) exchange<false>(Window::top + top, lines);
    }
  }

  // Copies rows from scratch into the tile, or back.
  template <bool In>
  FASTPOSE_MATH void exchange(int top, unsigned lines) const {
    Bin<T>* waiting = scratch + top * width;
    for (unsigned i = threadIdx.x; i < lines * width; i += threads) {
      Bin<T>* near = tile() + i + i / width * (pitch - width);
      if constexpr (In) copy_async<sizeof(Z)>(near, waiting + i);
      else waiting[i] = *near;
    }
    if constexpr (In) commit_copies(), wait_for_copies<0>();
    __syncthreads();
  }

  // Shows `visit` the pixels of some rows. Lanes run along x here, so that global memory is coalesced.
  template <class Window, bool Inverse, bool Forward, class Given, class Visit>
  static FASTPOSE_MATH void pixels(Bin<T>* rows, int top, unsigned lines, Given given, Visit visit) {
    // A column's imaginary part is the pixel `width` to its right, or minus the one `width` to its left.
    constexpr int shift = Window::centre > 0 ? -width : width, sign = Window::centre > 0 ? -1 : 1;
    constexpr bool loads = !same_type<Given, decltype(nullptr)>;
    constexpr int batch = 8;
    const auto has = [](unsigned x, int part) {
      constexpr int right = Window::columns - Window::centre;
      if (part == 0) return right >= width || int(x) < right;
      return Window::centre > 0 ? int(x) >= width - Window::centre : right > width && int(x) < right - width;
    };
    const auto offset = [&](unsigned i, int part) {
      return top * Window::pitch + int(i) + int(i / width) * (Window::pitch - width) + Window::centre + part * shift;
    };
#pragma unroll 1
    for (unsigned first = threadIdx.x; first < lines * width; first += batch * threads) {
      // All of a batch's loads are under way before the first is needed.
      S values[batch][2] = {};
      if constexpr (loads)
#pragma unroll
        for (int slot = 0; slot < 2 * batch; ++slot) {
          const unsigned i = first + slot / 2 * threads;
          if (i < lines * width && has(i % width, slot % 2)) values[slot / 2][slot % 2] = __ldg(given + offset(i, slot % 2));
        }
#pragma unroll
      for (int slot = 0; slot < batch; ++slot) {
        const unsigned i = first + slot * threads, x = i % width;
        if (i >= lines * width) break;
        Bin<T>& place = rows[i + i / width * (pitch - width)];
        const Z twist = read(twists()[x]), z = Inverse ? times_conjugate(read(place), twist) : Z{};
        if constexpr (Forward) {
          const T re = has(x, 0) ? T(visit(offset(i, 0), values[slot][0], z.re)) : 0;
          const T im = has(x, 1) ? sign * T(visit(offset(i, 1), values[slot][1], sign * z.im)) : 0;
          place = Z{re, im} * twist;
        } else {
          if (has(x, 0)) visit(offset(i, 0), values[slot][0], z.re);
          if (has(x, 1)) visit(offset(i, 1), values[slot][1], sign * z.im);
        }
      }
    }
    __syncthreads();
  }
};

}  // namespace fastpose::spatial
