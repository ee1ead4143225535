// Converts arguments and releases the GIL. Addresses and streams cross as integers.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "overspill/overspill.h"

namespace nb = nanobind;

namespace overspill {
namespace {

using Unlocked = nb::call_guard<nb::gil_scoped_release>;
using Address = std::uintptr_t;
using HostBytes = nb::ndarray<std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Id = std::pair<std::size_t, std::size_t>;
using TensorRow = std::tuple<std::string, std::vector<std::uint64_t>, DType, bool>;
using UnitRow = std::pair<std::string, std::vector<TensorRow>>;
using GroupRow = std::tuple<std::vector<Id>, double, double, double, double, double>;

void* pointer(Address address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

std::span<std::byte> bytes_of(const HostBytes& array) {
  return std::as_writable_bytes(std::span(array.data(), array.size()));
}

std::vector<TensorId> ids_of(const std::vector<Id>& pairs) {
  std::vector<TensorId> ids;
  ids.reserve(pairs.size());
  for (const auto& [unit, index] : pairs) ids.push_back({unit, index});
  return ids;
}

std::vector<Group> groups_of(const std::vector<GroupRow>& rows) {
  std::vector<Group> groups;
  groups.reserve(rows.size());
  for (const auto& [ids, lr, beta1, beta2, eps, decay] : rows) {
    groups.push_back({ids_of(ids), lr, beta1, beta2, eps, decay});
  }
  return groups;
}

ModelSpec model_of(const std::vector<UnitRow>& rows) {
  ModelSpec model;
  for (const auto& [unit, tensors] : rows) {
    model.push_back({unit, {}});
    for (const auto& [name, shape, dtype, trainable] : tensors) {
      model.back().tensors.push_back({name, shape, dtype, trainable});
    }
  }
  return model;
}

nb::dict by_tier(const TierBytes& bytes) {
  nb::dict result;
  for (const Tier tier : kTiers) result[name_of(tier)] = bytes[tier];
  return result;
}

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
  nb::enum_<DType>(m, "DType").value("FP32", DType::Float32).value("BF16", DType::BFloat16);
  nb::enum_<Field>(m, "Field")
      .value("WEIGHT", Field::Weight)
      .value("EXP_AVG", Field::ExpAvg)
      .value("EXP_AVG_SQ", Field::ExpAvgSq);

  nb::class_<Config>(m, "Config")
      .def(nb::init<>())
      .def("set_json", [](Config& config, const std::string& json) { config.set_json(json); })
      .def("validate", &Config::validate)
      .def_prop_ro(
          "device",
          [](const Config& config) {
            return std::array{"auto", "cuda", "cpu"}.at(static_cast<std::size_t>(config.device));
          })
      .def_ro("timeout", &Config::timeout)
      .def_ro("activation_memory", &Config::activation_memory)
      .def_rw("on_warning", &Config::on_warning);

  nb::class_<World>(m, "World")
      .def_static("from_environment", &World::from_environment)
      .def_rw("rank", &World::rank)
      .def_rw("size", &World::size)
      .def_rw("local_rank", &World::local_rank)
      .def("meet_through", [](World& world, StoreRendezvous::Put put, StoreRendezvous::Take take) {
        world.rendezvous = std::make_shared<StoreRendezvous>(std::move(put), std::move(take));
      });

  nb::class_<Plan> plan(m, "Plan",
                        "What the engine decided. Bytes are those of one rank, by tier.");
  plan.def_ro("stage", &Plan::stage)
      .def_ro("ranks", &Plan::ranks)
      .def_ro("device", &Plan::device)
      .def_ro("parameters", &Plan::parameters)
      .def_ro("trainable_parameters", &Plan::trainable_parameters)
      .def_ro("activation_bytes", &Plan::activation_bytes)
      .def_ro("_weight_leases", &Plan::weight_leases)
      .def_prop_ro("state_bytes",
                   [](const Plan& self) {
                     TierBytes bytes;
                     for (const Tier tier : kTiers) bytes[tier] = self.state_bytes(tier);
                     return by_tier(bytes);
                   })
      .def("__repr__", &Plan::describe);
  for (const auto& [name, member] : {std::pair{"weight_bytes", &Plan::weight_bytes},
                                     {"gradient_bytes", &Plan::gradient_bytes},
                                     {"optimizer_bytes", &Plan::optimizer_bytes},
                                     {"total_bytes", &Plan::total_bytes},
                                     {"budget_bytes", &Plan::budget_bytes}}) {
    plan.def_prop_ro(name, [member = member](const Plan& self) { return by_tier(self.*member); });
  }

  nb::class_<Weights>(m, "Lease")
      .def(
          "release", [](Weights& lease) { lease.release(); }, Unlocked())
      .def("addresses", [](const Weights& lease) {
        std::vector<Address> addresses;
        for (const DeviceTensor& tensor : lease.tensors())
          addresses.push_back(reinterpret_cast<Address>(tensor.data));
        return addresses;
      });
}

nb::dict stats_of(const Engine& engine) {
  Stats stats;
  {
    const nb::gil_scoped_release unlocked;
    stats = engine.stats();
  }
  nb::dict result;
  result["steps"] = stats.steps;
  result["skipped_steps"] = stats.skipped_steps;
  result["updates_in_backward"] = stats.updates_in_backward;
  result["fetches"] = stats.fetches;
  result["io_backend"] = stats.io_backend;
  result["simd"] = stats.simd;
  result["cores"] = stats.cores;
  result["peak_bytes"] = by_tier(stats.peak_bytes);
  result["nvme_read_bytes"] = stats.nvme_read_bytes;
  result["nvme_written_bytes"] = stats.nvme_written_bytes;
  result["to_device_bytes"] = stats.to_device_bytes;
  result["from_device_bytes"] = stats.from_device_bytes;
  result["collective_bytes"] = stats.collective_bytes;
  result["stall_seconds"] = stats.stall_seconds;
  return result;
}

nb::ndarray<std::uint8_t> device_memory_of(const Engine& engine) {
  const std::span<std::byte> memory = engine.device_memory();
  const std::string& name = engine.plan().device;
  const bool cpu = name == "cpu";
  return {memory.data(),
          {memory.size()},
          {},
          {},
          nb::dtype<std::uint8_t>(),
          cpu ? nb::device::cpu::value : nb::device::cuda::value,
          cpu ? 0 : std::stoi(name.substr(name.find(':') + 1))};
}

template <auto Call>
auto on_stream(Engine& engine, Address stream) {
  return (engine.*Call)({pointer(stream)});
}

void bind_engine(nb::module_& m) {
  using Source = std::function<void(Id, std::uint64_t, Address, std::size_t)>;
  nb::class_<Engine>(m, "Engine")
      .def("__init__",
           [](Engine* self, const std::vector<UnitRow>& model, const Config& config,
              const World& world) {
             const nb::gil_scoped_release unlocked;
             new (self) Engine(model_of(model), config, world);
           })
      .def(
          "load_weights",
          [](Engine& engine, const Source& source, const std::vector<Id>& from_rank_0) {
            engine.load_weights(
                [&](TensorId id, std::uint64_t first, std::span<std::byte> out) {
                  source({id.unit, id.index}, first, reinterpret_cast<Address>(out.data()),
                         out.size());
                },
                ids_of(from_rank_0));
          },
          Unlocked())
      .def(
          "fetch",
          [](Engine& engine, std::size_t unit, Address stream) {
            return engine.fetch(unit, {pointer(stream)});
          },
          Unlocked())
      .def(
          "submit",
          [](Engine& engine, std::size_t unit, const std::vector<Address>& addresses,
             Address stream, bool last) {
            std::vector<const void*> gradients(addresses.size());
            std::transform(addresses.begin(), addresses.end(), gradients.begin(), pointer);
            engine.submit(unit, gradients, {pointer(stream)},
                          last ? Submission::Last : Submission::MoreMayFollow);
          },
          Unlocked())
      .def("end_forward", on_stream<&Engine::end_forward>, Unlocked())
      .def("end_backward", on_stream<&Engine::end_backward>, Unlocked())
      .def("fence", on_stream<&Engine::fence>, Unlocked())
      .def(
          "clip_grad_norm",
          [](Engine& engine, double max_norm, Address stream) {
            return engine.clip_grad_norm(max_norm, {pointer(stream)});
          },
          Unlocked())
      .def(
          "step",
          [](Engine& engine, const std::vector<GroupRow>& groups, Address stream) {
            return engine.step(groups_of(groups), {pointer(stream)}).grad_norm;
          },
          Unlocked())
      .def(
          "begin_step",
          [](Engine& engine, const std::vector<GroupRow>& groups) {
            engine.begin_step(groups_of(groups));
          },
          Unlocked())
      .def(
          "finish_step",
          [](Engine& engine, Address stream) {
            return engine.finish_step({pointer(stream)}).grad_norm;
          },
          Unlocked())
      .def("abandon_step", &Engine::abandon_step, Unlocked())
      .def(
          "has_gradient",
          [](const Engine& engine, Id id) {
            return engine.has_gradient({id.first, id.second});
          },
          Unlocked())
      .def(
          "zero_grad",
          [](Engine& engine, const std::vector<Id>& ids, bool drop) {
            engine.zero_grad(ids_of(ids), drop ? Reset::Drop : Reset::Zero);
          },
          Unlocked())
      .def("read",
           [](Engine& engine, Id id, Field field, DType dtype, const HostBytes& out) {
             const nb::gil_scoped_release unlocked;
             engine.read({id.first, id.second}, field, dtype, bytes_of(out));
           })
      .def("write",
           [](Engine& engine, Id id, const HostBytes& values) {
             const nb::gil_scoped_release unlocked;
             engine.write({id.first, id.second}, bytes_of(values));
           })
      .def("broadcast",
           [](Engine& engine, const HostBytes& bytes) {
             const nb::gil_scoped_release unlocked;
             engine.broadcast(bytes_of(bytes));
           })
      .def(
          "step_count",
          [](const Engine& engine, Id id) {
            return engine.step_count({id.first, id.second});
          },
          Unlocked())
      .def("mean", &Engine::mean, Unlocked())
      .def("synchronize", &Engine::synchronize, Unlocked())
      .def("close", &Engine::close, Unlocked())
      .def("abort", &Engine::abort, Unlocked())
      .def("stats", stats_of)
      .def("device_memory", device_memory_of, nb::rv_policy::reference)
      .def_prop_ro("rank", &Engine::rank)
      .def_prop_ro("plan", &Engine::plan, nb::rv_policy::copy);
}

}  // namespace
}  // namespace overspill

NB_MODULE(_core, m) {
  nb::set_leak_warnings(false);  // A model and its engine usually live until the very end.
  overspill::bind_errors(m);
  overspill::bind_values(m);
  overspill::bind_engine(m);
  m.def("format_size", overspill::format_size);
}
