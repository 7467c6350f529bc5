// Finding and cropping the person in a depth frame. Depth is in millimetres, and 0 is a hole.
#pragma once

#include <array>
#include <cstdint>

namespace fastpose {

// Of the pixels within `reach` of the median depth: mean column, mean row, mean depth, and the sum of squared depths.
std::array<double, 4> locate_person(std::uintptr_t frame, int height, int width, int reach);

// Averages the depths in [near, far] over each cell of a grid laid on the frame, and writes (origin - mean) * gain
// to `out` (rows, columns; float32), or 0 where less than `least_cover` of the cell has such a depth. The grid starts
// at (left, top), counted from the frame's corner; a negative cell width runs it leftwards.
void resample_depth(std::uintptr_t frame, int height, int width, double left, double top, double cell_width,
                    double cell_height, float near, float far, float least_cover, float origin, float gain,
                    std::uintptr_t out, int rows, int columns);

}  // namespace fastpose
