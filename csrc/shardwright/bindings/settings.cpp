// The auto-parallel settings, with Python's types checked strictly.

#include "shardwright/core/settings/settings.h"

#include <cmath>

#include "shardwright/bindings/bindings.h"
#include "shardwright/core/error.h"

namespace shardwright::bindings {
namespace {

bool is_integer(const py::handle& value) {
  return py::isinstance<py::int_>(value) && !py::isinstance<py::bool_>(value);
}
bool is_listed(const py::handle& value) {
  return py::isinstance<py::list>(value) || py::isinstance<py::tuple>(value);
}

class SettingReader {
 public:
  SettingReader(std::string name, const py::handle& value)
      : name_(std::move(name)), value_(value) {}

  SettingValue read() const {
    const SettingKind kind = kind_of_setting(name_);
    if (value_.is_none() && std::holds_alternative<std::monostate>(Settings().get(name_)))
      return {};
    switch (kind) {
      case SettingKind::kFlag:
        expect(py::isinstance<py::bool_>(value_), "True or False");
        return value_.cast<bool>();
      case SettingKind::kInteger:
        return integer(value_, "an int");
      case SettingKind::kText:
        expect(py::isinstance<py::str>(value_), "a str");
        return value_.cast<std::string>();
      case SettingKind::kDatasetStrategy:
        return py::isinstance<py::str>(value_) ? SettingValue(value_.cast<std::string>()) : parts();
      default:
        return lists(kind == SettingKind::kPercentages);
    }
  }

 private:
  void expect(bool condition, const char* wanted) const {
    if (!condition)
      throw py::type_error(
          concatenate(name_, " takes ", wanted, ", not ", std::string(py::repr(value_))));
  }

  int64_t integer(const py::handle& value, const char* wanted) const {
    expect(is_integer(value), wanted);
    int overflow = 0;
    const int64_t number = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
    if (overflow != 0) fail(name_, " cannot be ", std::string(py::repr(value_)));
    return number;
  }

  std::vector<Shape> parts() const {
    const char* const wanted = "a str, or a tuple of ints for each input";
    expect(is_listed(value_), wanted);
    std::vector<Shape> inputs;
    for (const py::handle input : value_) {
      expect(is_listed(input), wanted);
      Shape& counts = inputs.emplace_back();
      for (const py::handle count : input) counts.push_back(integer(count, wanted));
    }
    return inputs;
  }

  ListsByAxis lists(bool takes_fractions) const {
    const char* const wanted = takes_fractions ? "a list of numbers, or a dict of them by mesh axis"
                                               : "a list of ints, or a dict of them by mesh axis";
    const auto by_axis =
        py::isinstance<py::dict>(value_) ? value_.cast<py::dict>() : py::dict(py::arg("") = value_);
    ListsByAxis all;
    for (const auto& [axis, list] : by_axis) {
      expect(py::isinstance<py::str>(axis) && is_listed(list), wanted);
      std::vector<double>& numbers = all[axis.cast<std::string>()];
      for (const py::handle number : list) {
        const bool is_fraction = takes_fractions && py::isinstance<py::float_>(number);
        numbers.push_back(is_fraction ? number.cast<double>()
                                      : static_cast<double>(integer(number, wanted)));
      }
    }
    return all;
  }

  std::string name_;
  py::handle value_;
};

py::object setting_object(const SettingValue& value) {
  if (const auto* lists = std::get_if<ListsByAxis>(&value)) {
    py::dict by_axis;
    for (const auto& [axis, numbers] : *lists) {
      py::list list;
      for (const double number : numbers)
        list.append(number == std::floor(number) ? py::cast(static_cast<int64_t>(number))
                                                 : py::cast(number));
      if (axis.empty()) return list;
      by_axis[axis.c_str()] = list;
    }
    return by_axis;
  }
  if (const auto* inputs = std::get_if<std::vector<Shape>>(&value)) {
    py::list tuples;
    for (const Shape& counts : *inputs) tuples.append(py::tuple(py::cast(counts)));
    return py::tuple(tuples);
  }
  return py::cast(value);
}

}  // namespace

void bind_settings(py::module_& module) {
  py::class_<Settings>(module, "Settings")
      .def(py::init(&current_settings))
      .def("__getitem__", [](const Settings& self,
                             const std::string& name) { return setting_object(self.get(name)); })
      .def("is_set", &Settings::is_set)
      .def("changed", &Settings::changed);
  module.def("update_settings", [](const py::dict& given) {
    std::map<std::string, SettingValue> values;
    for (const auto& [key, value] : given) {
      const auto name = key.cast<std::string>();
      values[name] = SettingReader(name, value).read();
    }
    update_settings(values);
  });
  module.def("reset_settings", reset_settings);
}

}  // namespace shardwright::bindings
