// Points and spheres, laid out as the rows of a float32 array.
#pragma once

namespace fastpose::geometry {

struct Point {
  float x, y, z;

  Point operator+(Point other) const { return {x + other.x, y + other.y, z + other.z}; }
  Point operator-(Point other) const { return {x - other.x, y - other.y, z - other.z}; }
  Point operator*(float factor) const { return {x * factor, y * factor, z * factor}; }
  float dot(Point other) const { return x * other.x + y * other.y + z * other.z; }
};

struct Sphere {
  Point centre;
  float radius;
};

// All that a sphere sweeps while it moves and grows linearly from `start` to `end`.
struct Cone {
  Sphere start, end;

  Sphere at(float share) const {
    return {start.centre + (end.centre - start.centre) * share, start.radius + (end.radius - start.radius) * share};
  }
};

}  // namespace fastpose::geometry
