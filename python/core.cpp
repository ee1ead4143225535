// The module only converts arguments and releases the GIL.

#include "conversions.h"

namespace overspill::python {
namespace {

struct StoreRendezvous final : Rendezvous {
  using Put = std::function<void(const std::string&, const std::vector<std::uint8_t>&)>;
  using Take = std::function<std::vector<std::uint8_t>(const std::string&, std::int64_t)>;

  StoreRendezvous(Put put, Take take) : put(std::move(put)), take(std::move(take)) {}

  void set(const std::string& key, const std::string& value) override {
    put(key, {value.begin(), value.end()});
  }
  std::string get(const std::string& key, std::chrono::milliseconds timeout) override {
    const std::vector<std::uint8_t> value = take(key, timeout.count());
    return {value.begin(), value.end()};
  }

  Put put;
  Take take;
};

void bind_errors(nb::module_& m) {
  const nb::exception<Error> base(m, "Error", PyExc_RuntimeError);
  // NOLINTBEGIN(bugprone-throw-keyword-missing,bugprone-unused-raii)
  nb::exception<ConfigError>(m, "ConfigError", base);
  nb::exception<CapacityError>(m, "CapacityError", base);
  nb::exception<UsageError>(m, "UsageError", base);
  nb::exception<NonFiniteError>(m, "NonFiniteError", base);
  nb::exception<IoError>(m, "IoError", base);
  nb::exception<CheckpointError>(m, "CheckpointError", base);
  nb::exception<DeviceError>(m, "DeviceError", base);
  nb::exception<RankError>(m, "RankError", base);
  nb::exception<TimeoutError>(m, "TimeoutError", base);
  // NOLINTEND(bugprone-throw-keyword-missing,bugprone-unused-raii)
}

void bind_values(nb::module_& m) {
  nb::enum_<DType>(m, "DType")
      .value("FP32", DType::Float32)
      .value("BF16", DType::BFloat16)
      .value("BYTES", DType::Bytes);
  nb::enum_<Field>(m, "Field")
      .value("WEIGHT", Field::Weight)
      .value("EXP_AVG", Field::ExpAvg)
      .value("EXP_AVG_SQ", Field::ExpAvgSq);

  static constexpr auto word = [](Precision p) { return p == Precision::Same ? "same" : "fp32"; };
  nb::class_<Config>(m, "Config")
      .def(nb::init<>())
      .def(nb::init<const Config&>())
      .def("set_json", [](Config& config, const std::string& json) { config.set_json(json); })
      .def("validate", &Config::validate)
      .def_prop_ro(
          "device",
          [](const Config& config) -> std::string {
            if (config.gpu) return "cuda:" + std::to_string(*config.gpu);
            return std::array{"auto", "cuda", "cpu"}.at(static_cast<std::size_t>(config.device));
          })
      .def_ro("timeout", &Config::timeout)
      .def_ro("stage", &Config::stage)
      .def_ro("lockstep", &Config::lockstep)
      .def_prop_ro("homes_on_auto",
                   [](const Config& config) {
                     std::vector<std::string> names;
                     if (!config.weights) names.emplace_back("weights");
                     if (!config.gradients) names.emplace_back("gradients");
                     if (!config.optimizer) names.emplace_back("optimizer");
                     return names;
                   })
      .def_prop_ro("moments", [](const Config& config) { return name_of(config.moments); })
      .def_prop_ro("algorithm",
                   [](const Config& config) {
                     return std::array{"adamw", "sgd", "muon"}.at(
                         static_cast<std::size_t>(config.algorithm));
                   })
      .def_prop_ro("gradient_dtype",
                   [](const Config& config) { return word(config.gradient_dtype); })
      .def_prop_ro("reduce_dtype", [](const Config& config) { return word(config.reduce_dtype); })
      .def_prop_ro("activations",
                   [](const Config& config) {
                     return config.activations ? name_of(*config.activations) : "auto";
                   })
      .def_ro("nvme_dirs", &Config::nvme_dirs)
      .def_ro("tokens", &Config::tokens)
      .def_ro("slice_tokens", &Config::slice_tokens)
      .def_ro("accumulate", &Config::accumulate)
      .def_ro("device_memory", &Config::device_memory)
      .def_rw("activation_memory", &Config::activation_memory)
      .def_rw("on_pinning", &Config::on_pinning)
      .def_rw("on_warning", &Config::on_warning);

  nb::class_<DeepSpeedTranslation>(m, "DeepSpeedTranslation")
      .def_static("applies_to", &DeepSpeedTranslation::applies_to)
      .def_static("of", &DeepSpeedTranslation::of)
      .def_ro("settings", &DeepSpeedTranslation::settings)
      .def_ro("training", &DeepSpeedTranslation::training)
      .def_ro("account", &DeepSpeedTranslation::account)
      .def_ro("refusal", &DeepSpeedTranslation::refusal);

  nb::class_<World>(m, "World")
      .def_static("from_environment", &World::from_environment)
      .def_rw("rank", &World::rank)
      .def_rw("size", &World::size)
      .def_rw("local_rank", &World::local_rank)
      .def(
          "post",
          [](World& world, const std::string& key, const std::string& value) {
            world.rendezvous->set(key, value);
          },
          Unlocked())
      .def(
          "look_up",
          [](World& world, const std::string& key, int milliseconds) {
            return world.rendezvous->get(key, std::chrono::milliseconds(milliseconds));
          },
          Unlocked())
      .def("forget", [](World& world, const std::string& key) { world.rendezvous->forget(key); })
      .def("meet_through", [](World& world, StoreRendezvous::Put put, StoreRendezvous::Take take) {
        world.rendezvous = std::make_shared<StoreRendezvous>(std::move(put), std::move(take));
      });
}

void bind_checkpoint(nb::module_& m) {
  nb::class_<Checkpoint>(m, "Checkpoint")
      .def(nb::init<std::filesystem::path>(), Unlocked())
      .def_static("latest", &Checkpoint::latest, Unlocked())
      .def_static("attach", &Checkpoint::attach, Unlocked())
      .def_static("remove", &Checkpoint::remove, Unlocked())
      .def("tensors",
           [](const Checkpoint& checkpoint) {
             std::vector<TensorRow> rows;
             for (const TensorSpec& spec : checkpoint.tensors()) {
               rows.emplace_back(spec.name, spec.shape, spec.dtype, spec.trainable,
                                 spec.element_type);
             }
             return rows;
           })
      .def("step_count", &Checkpoint::step_count)
      .def_prop_ro("moments", [](const Checkpoint& self) { return name_of(self.moments()); })
      .def_prop_ro("ranks", &Checkpoint::ranks)
      .def_prop_ro("size", &Checkpoint::bytes)
      .def("shared_extra", [](const Checkpoint& self) { return as_bytes(self.shared_extra()); })
      .def("read",
           [](const Checkpoint& checkpoint, const std::string& name, DType dtype,
              const HostBytes& out, std::uint64_t first) {
             unlocked([&] { checkpoint.read(name, Field::Weight, dtype, bytes_of(out), first); });
           })
      .def("verify", &Checkpoint::verify, Unlocked())
      .def("verify_attachments", &Checkpoint::verify_attachments, Unlocked());

  nb::enum_<LoadScope>(m, "LoadScope")
      .value("EVERYTHING", LoadScope::Everything)
      .value("WEIGHTS", LoadScope::Weights);
  nb::class_<CheckedLoad>(m, "CheckedLoad")
      .def_ro("scope", &CheckedLoad::scope)
      .def_ro("is_loaded", &CheckedLoad::is_loaded)
      .def_prop_ro("shared", [](const CheckedLoad& self) { return as_bytes(self.extras.shared); })
      .def_prop_ro("own",
                   [](const CheckedLoad& self) { return as_bytes(self.extras.own.value_or("")); });
}

using Reader = std::function<void(Address out, std::size_t bytes, std::uint64_t first)>;
using ExportRow =
    std::tuple<std::string, std::string, std::uint64_t, std::vector<std::uint64_t>, Reader>;

/// Returns why it could not write, if it could not.
using FileAdder = std::function<std::optional<std::string>(const std::filesystem::path&)>;

void export_rows(const std::filesystem::path& directory,
                 const std::map<std::string, std::vector<ExportRow>>& files,
                 std::uint64_t file_bytes, const FileAdder& add_files, Engine* engine) {
  Export contents;
  for (const auto& [file, rows] : files) {
    std::vector<ExportTensor>& tensors = contents.files[file];
    for (const ExportRow& row : rows) {
      const auto read = [&row](std::span<std::byte> out, std::uint64_t first) {
        std::get<Reader>(row)(reinterpret_cast<Address>(out.data()), out.size(), first);
      };
      tensors.push_back(
          {std::get<0>(row), std::get<1>(row), std::get<2>(row), std::get<3>(row), read});
    }
  }
  contents.file_bytes = file_bytes;
  contents.add_files = [&](const std::filesystem::path& folder) {
    if (const std::optional<std::string> error = add_files(folder)) throw IoError(*error);
  };
  if (engine != nullptr) {
    contents.rank = engine->rank();
    contents.broadcast = [engine](std::span<std::byte> bytes) { engine->broadcast(bytes); };
  }
  write_export(contents, directory);
}

}  // namespace
}  // namespace overspill::python

NB_MODULE(_core, m) {
  namespace python = overspill::python;
  nb::set_leak_warnings(false);  // A model and its engine usually live until the very end.
  python::bind_errors(m);
  python::bind_ctrl_c(m);
  python::bind_dictionaries(m);
  python::bind_values(m);
  python::bind_checkpoint(m);
  python::bind_planning(m);
  python::bind_engine(m);
  m.def("write_export", python::export_rows, nb::arg(), nb::arg(), nb::arg(), nb::arg(),
        nb::arg().none(), python::Unlocked());
  m.def("format_size", overspill::format_size);
  m.def("has_gpu", overspill::has_gpu);
}
