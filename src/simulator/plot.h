#pragma once

#include <span>
#include <sstream>
#include <string>
#include <string_view>

namespace dtr::simulator {

struct Axis {
  std::string title;
  double min = 0;
  double max = 1;    // REQUIRES: greater than min.
  std::string unit;  // Follows each tick's number.
};

struct Point {
  double x = 0;
  double y = 0;
};

// Draws an inline SVG chart in the axes' units. It escapes all text. `style` is a list of CSS
// classes, so that the page decides how things look.
class Plot {
 public:
  Plot(Axis x, Axis y, double height);

  void line(std::span<const Point> points, std::string_view style);
  // Fills from the points down to the height `floor`.
  void area(std::span<const Point> points, double floor, std::string_view style,
            std::string_view tooltip);
  void dot(Point point, std::string_view style, std::string_view tooltip);
  void horizontal_rule(double y, std::string_view label);
  // A rule is left out unless it lies to the right of the last one's label.
  void vertical_rule(double x, std::string_view label);

  std::string svg(std::string_view description) const;

 private:
  double to_x(double x) const;
  double to_y(double y) const;
  void write_points(std::span<const Point> points);
  void write_axes(std::ostream& out) const;

  Axis x_;
  Axis y_;
  double height_;
  double free_label_x_ = 0;
  std::ostringstream data_;     // Clipped to the axes.
  std::ostringstream overlay_;  // Not clipped.
};

}  // namespace dtr::simulator
