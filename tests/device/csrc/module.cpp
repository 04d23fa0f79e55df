#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include "plug_in.h"
#include "stream.h"

PYBIND11_MODULE(_simulator, module) {
  using namespace simulator;
  module.attr("DEVICE_COUNT") = static_cast<int>(kDeviceCount);
  module.def("install", [] {
    register_runtime();
    register_kernels();
    register_autocast();
  });
  module.def("default_generator", &default_generator);
  module.def("make_backend", &make_backend);
  pybind11::enum_<Omission>(module, "Omission")
      .value("nothing", Omission::kNothing)
      .value("waits", Omission::kWaitsForCollectives)
      .value("record_stream", Omission::kRecordStream);
  module.def("omit", [](Omission planted) { omission() = planted; });
  module.def("set_lag", &set_lag);
  module.def("host_waits", [] {
    return std::tuple(host_wait_count(HostWait::kRead), host_wait_count(HostWait::kUpload),
                      host_wait_count(HostWait::kSynchronize));
  });
}
