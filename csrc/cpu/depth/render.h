// The renderer's inner loops. Lengths are metres, arrays are float32 unless said, and a depth buffer holds infinity
// where nothing is seen.
#pragma once

#include <array>
#include <cstdint>

namespace fastpose {

using Intrinsics = std::array<float, 4>;  // fx, fy, cx, cy

// Cones are (count, 2, 4): the spheres x, y, z, radius at both ends, in the axes right, down, forward.
void draw_cones(std::uintptr_t depth, int height, int width, Intrinsics camera, std::uintptr_t cones, int count);

// A sheet is (rows, columns, 3) points in the same axes.
void draw_sheet(std::uintptr_t depth, int height, int width, Intrinsics camera, std::uintptr_t sheet, int rows,
                int columns);

// Writes uint16 millimetres as a sensor would: noise of `noise` metres at 1 m, growing with the square of depth, and
// a chance of `edge_loss` that a pixel at a jump in depth is lost.
void sense_depth(std::uintptr_t depth, int height, int width, float noise, float edge_loss, std::uint32_t seed,
                 std::uintptr_t out);

// Advances a blanket by `seconds`, with y up. `state` is (3, rows, columns, 3): positions, velocities, and the flat
// grid on which it was laid. It lies on a mattress whose top is y = 0 for |x| < half_width, and on cones that move
// from `before` to `cones`.
void step_blanket(std::uintptr_t state, int rows, int columns, std::uintptr_t before, std::uintptr_t cones, int count,
                  float half_width, float seconds);

}  // namespace fastpose
