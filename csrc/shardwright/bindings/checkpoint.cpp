// The parts of a checkpoint that are bytes and regions.

#include <torch/csrc/utils/pybind.h>

#include "shardwright/bindings/bindings.h"
#include "shardwright/core/checkpoint/checksum.h"
#include "shardwright/runtime/checkpoint/shards.h"
#include "shardwright/runtime/comm/communicator.h"

// A range crosses as a pair.
template <>
struct pybind11::detail::type_caster<shardwright::Range> {
  PYBIND11_TYPE_CASTER(shardwright::Range, const_name("tuple[int, int]"));

  bool load(handle source, bool converts) {
    make_caster<std::pair<int64_t, int64_t>> pair;
    if (!pair.load(source, converts)) return false;
    std::tie(value.begin, value.end) = cast_op<std::pair<int64_t, int64_t>>(pair);
    return true;
  }
  static handle cast(shardwright::Range range, return_value_policy /*policy*/, handle /*parent*/) {
    return pybind11::make_tuple(range.begin, range.end).release();
  }
};

namespace shardwright::bindings {
namespace {

const Group& host_group_of_all(Communicator& job) {
  return job.group(Mesh::of_shape({job.rank_count()}).ranks(), true);
}

void bind_files(py::module_& module) {
  py::class_<CheckedFile>(module, "CheckedFile")
      .def(py::init<std::string, int64_t, int64_t, std::vector<uint32_t>>())
      .def_readonly("bytes", &CheckedFile::bytes)
      .def_readonly("checksums", &CheckedFile::checksums);
  module.def("write_checked_file", write_checked_file, Unlocked());
  module.def("checksum_of", checksum_of, Unlocked());
  module.def("crc32c", [](std::string_view bytes) { return crc32c(bytes); });
  py::class_<ShardReader::StoredRegion>(module, "StoredRegion")
      .def(py::init<size_t, int64_t, Region>());
  py::class_<ShardReader>(module, "ShardReader")
      .def(py::init<std::vector<CheckedFile>>())
      .def("want", &ShardReader::want)
      .def("want_bytes", &ShardReader::want_bytes)
      .def("verify", &ShardReader::verify, Unlocked())
      .def("read", &ShardReader::read, Unlocked());
}

}  // namespace

void bind_checkpoint(py::module_& module) {
  bind_files(module);
  module.def("regions_to_store", regions_to_store);
  module.def("data_to_store", data_to_store, Unlocked());
  module.def("needs_region", needs_region);
  module.def("fill_from_region", fill_from_region, Unlocked());
  module.def("check_tiling", check_tiling);
  module.def("choose_writers", choose_writers);
  module.def(
      "collect_letters",
      [](Communicator& job, const std::string& letter, const std::string& use) {
        return host_group_of_all(job).collect_letters(letter, use);
      },
      Unlocked());
  module.def(
      "deal_letters",
      [](Communicator& job, const std::vector<std::string>& letters, const std::string& use) {
        return host_group_of_all(job).deal_letters(letters, use);
      },
      Unlocked());
}

}  // namespace shardwright::bindings
