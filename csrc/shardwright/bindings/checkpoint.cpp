// Saving and loading checkpoints.

#include <pybind11/functional.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include "shardwright/bindings/bindings.h"
#include "shardwright/core/checkpoint/checksum.h"
#include "shardwright/core/checkpoint/folders.h"
#include "shardwright/core/checkpoint/safetensors.h"
#include "shardwright/core/checkpoint/simulation.h"
#include "shardwright/core/error.h"
#include "shardwright/runtime/checkpoint/files.h"
#include "shardwright/runtime/checkpoint/save.h"
#include "shardwright/runtime/checkpoint/shard_reader.h"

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

void bind_checkpoint_ranks(py::module_& module) {
  py::register_local_exception<CheckpointError>(module, "CheckpointError", PyExc_RuntimeError)
      .doc() =
      "A checkpoint could not be saved or loaded. Every rank raises it, with the same text.";
  py::class_<CheckpointRanks>(module, "CheckpointRanks")
      .def(py::init(&checkpoint_ranks))
      .def_readonly("rank", &CheckpointRanks::rank)
      .def_readonly("count", &CheckpointRanks::count)
      .def(
          "agree",
          [](const CheckpointRanks& ranks, const std::string& use, const Shape& values,
             const std::optional<std::string>& failure) {
            Vote vote{.failure = failure, .compared = {values.begin(), values.end()}};
            return ranks.agree(use, [&] { return vote; }).differs;
          },
          Unlocked())
      .def("from_first",
           [](const CheckpointRanks& ranks, const std::string& use, const std::string& text,
              const std::optional<std::string>& failure) {
             std::string first;
             {
               const py::gil_scoped_release unlocked;
               first =
                   ranks.from_first(use, [&] { return failure ? throw Error(*failure) : text; });
             }
             return py::bytes(first);
           })
      .def("expect_same_folder", &CheckpointRanks::expect_same_folder, Unlocked())
      .def("expect_weights_used", &CheckpointRanks::expect_weights_used, Unlocked());
  module.def("simulated_first_rank", simulated_first_rank);
}

void bind_checkpoint_folders(py::module_& module) {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const std::filesystem::filesystem_error& error) {
      errno = error.code().value();
      PyErr_SetFromErrnoWithFilename(PyExc_OSError, error.path1().c_str());
    }
  });
  module.attr("MANIFEST_NAME") = kManifestName;
  module.def("set_save_probe", set_save_probe);
  module.def("sync_to_disk", sync_to_disk, Unlocked());
  py::class_<WriterLock>(module, "WriterLock")
      .def(py::init<std::filesystem::path>())
      .def("close", &WriterLock::release, Unlocked());
  py::class_<StagingFolder>(module, "Staging")
      .def(py::init<std::filesystem::path>())
      .def_property_readonly("path", &StagingFolder::path)
      .def("close", &StagingFolder::close, Unlocked());
  module.def("numbered_folders", numbered_folders);
  module.def("remove_checkpoint", remove_checkpoint, Unlocked());
  module.def("read_manifest_text", [](const std::filesystem::path& folder) {
    return py::bytes(read_manifest_text(folder));
  });
}

void bind_checkpoint_saving(py::module_& module) {
  py::class_<SavedState>(module, "SavedState")
      .def(py::init())
      .def("add_tensor", &SavedState::add_tensor)
      .def("set_values",
           [](SavedState& self, std::string_view state, std::string_view about) {
             self.state = Json::parse(state);
             self.about = Json::parse(about);
           })
      .def_readwrite("random_state", &SavedState::random_state);
  py::class_<CheckpointSave>(module, "CheckpointSave")
      .def(py::init([](const CheckpointRanks& ranks, const SavedState& state,
                       const std::filesystem::path& folder, std::optional<int64_t> keep,
                       bool copies, bool joins_ragged) {
        const py::gil_scoped_release unlocked;
        return std::make_unique<CheckpointSave>(ranks, state, folder,
                                                SaveOptions{keep, copies, joins_ragged});
      }))
      .def("finish", &CheckpointSave::finish, Unlocked());
  module.def("expect_equal_replicas", expect_equal_replicas, Unlocked());
}

void bind_checkpoint_loading(py::module_& module) {
  py::class_<OpenCheckpoint>(module, "OpenCheckpoint")
      .def(py::init<std::filesystem::path, std::string, int, int>())
      .def("opened_index_count", &OpenCheckpoint::opened_index_count)
      .def("rank_count", [](const OpenCheckpoint& self) { return self.manifest().rank_count; })
      .def("values",
           [](const OpenCheckpoint& self) {
             return std::pair(self.manifest().state.dump(), self.manifest().about.dump());
           })
      .def("tensors",
           [](const OpenCheckpoint& self) {
             std::vector<std::tuple<std::string, at::ScalarType, Shape>> tensors;
             for (const StoredTensor& tensor : self.manifest().tensors)
               tensors.emplace_back(tensor.name, dtype_named(tensor.dtype), tensor.shape);
             return tensors;
           })
      .def("piece_count",
           [](OpenCheckpoint& self, const std::string& name) {
             return self.all_pieces(self.manifest().tensor(name)).size();
           })
      .def("random_state", &OpenCheckpoint::random_state)
      .def("verify_all", &OpenCheckpoint::verify_all, Unlocked());
  py::class_<ShardReader>(module, "ShardReader")
      .def(py::init<OpenCheckpoint&>(), py::keep_alive<1, 2>())
      .def("want", &ShardReader::want)
      .def("verify", &ShardReader::verify, Unlocked())
      .def("read", &ShardReader::read, Unlocked());
  module.def("expect_fillable", expect_fillable);
  module.def("needs_region", needs_region);
  module.def("fill_from_region", fill_from_region, Unlocked());
  module.def("check_tiling", check_tiling);
}

}  // namespace

void bind_checkpoint(py::module_& module) {
  bind_checkpoint_ranks(module);
  bind_checkpoint_folders(module);
  bind_checkpoint_saving(module);
  bind_checkpoint_loading(module);
  module.def("checksum_of", [](const at::Tensor& plain) { return checksum_of(plain); }, Unlocked());
  module.def("crc32c", [](std::string_view bytes) { return crc32c(bytes); });
  module.def("stored_dtype_names", stored_dtype_names);
  module.def("safetensors_header",
             [](const std::vector<std::tuple<std::string, std::string, Shape>>& tensors) {
               std::vector<SafetensorsEntry> entries;
               entries.reserve(tensors.size());
               for (const auto& [key, dtype, shape] : tensors)
                 entries.push_back({key, dtype, shape});
               return py::bytes(safetensors_header(entries));
             });
}

}  // namespace shardwright::bindings
