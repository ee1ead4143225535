#include "conversions.h"

namespace overspill::python {
namespace {

using Id = std::pair<std::size_t, std::size_t>;
using GroupRow = std::tuple<std::vector<Id>, double, double, double, double, double, Rule, bool,
                            double, double, bool>;
using ArrayRow = std::tuple<Id, Part, std::uint64_t, Address>;
using HostFloats = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

void* pointer(Address address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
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
  for (const GroupRow& row : rows) {
    groups.push_back(std::apply(
        [](const auto& ids, auto... rest) {
          return Group{ids_of(ids), rest...};
        },
        row));
  }
  return groups;
}

std::vector<WholeArray> arrays_of(const std::vector<ArrayRow>& rows) {
  std::vector<WholeArray> arrays;
  arrays.reserve(rows.size());
  for (const auto& [id, part, bytes, address] : rows) {
    arrays.push_back({{id.first, id.second}, part, bytes, pointer(address)});
  }
  return arrays;
}

std::span<const float> floats_of(const HostFloats& array) {
  return {array.data(), array.size()};
}

/// The calls that PyTorch's own optimizers and its `grad` need.
void bind_adoption(nb::module_& m, nb::class_<Engine>& engines) {
  nb::enum_<Rule>(m, "Rule")
      .value("ADAMW", Rule::AdamW)
      .value("ADAM", Rule::Adam)
      .value("SGD", Rule::Sgd)
      .value("OWN", Rule::Own);
  nb::enum_<Part>(m, "Part")
      .value("WEIGHT", Part::Weight)
      .value("REMAINDER", Part::Remainder)
      .value("GRADIENT", Part::Gradient)
      .value("FIRST_MOMENT", Part::FirstMoment)
      .value("SECOND_MOMENT", Part::SecondMoment);
  engines
      .def(
          "grad_norm",
          [](Engine& engine, const std::vector<Id>& ids, Address stream) {
            return engine.grad_norm(ids_of(ids), {pointer(stream)});
          },
          Unlocked())
      .def(
          "scale_gradients",
          [](Engine& engine, const std::vector<Id>& ids, const std::vector<double>& factors) {
            engine.scale_gradients(ids_of(ids), factors);
          },
          Unlocked())
      .def("write_gradient",
           [](Engine& engine, Id id, const HostFloats& values, Address stream) {
             const nb::gil_scoped_release release;
             engine.write_gradient({id.first, id.second}, floats_of(values), {pointer(stream)});
           })
      .def(
          "write_moments",
          [](Engine& engine, Id id, const HostFloats& first, const HostFloats& second,
             std::uint64_t steps) {
            const nb::gil_scoped_release release;
            engine.write_moments({id.first, id.second}, floats_of(first), floats_of(second), steps);
          })
      .def(
          "copy_out",
          [](Engine& engine, const std::vector<ArrayRow>& rows, const std::vector<ArrayRow>& next,
             Address stream) {
            engine.copy_out(arrays_of(rows), arrays_of(next), {pointer(stream)});
          },
          Unlocked())
      .def(
          "copy_in",
          [](Engine& engine, const std::vector<ArrayRow>& rows, Address stream) {
            engine.copy_in(arrays_of(rows), {pointer(stream)});
          },
          Unlocked())
      .def(
          "gradient_scale",
          [](const Engine& engine, Id id) {
            return engine.gradient_scale({id.first, id.second});
          },
          Unlocked())
      .def("all_gather", [](Engine& engine, const nb::bytes& message) {
        const std::string mine(message.c_str(), message.size());
        nb::list all;
        for (const std::string& each : unlocked([&] { return engine.all_gather(mine); })) {
          all.append(as_bytes(each));
        }
        return all;
      });
}

nb::dict stats_of(const Engine& engine) {
  const Stats stats = unlocked([&] { return engine.stats(); });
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
  result["checksum_seconds"] = stats.checksum_seconds;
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

}  // namespace

void bind_engine(nb::module_& m) {
  using Source = std::function<void(Id, std::uint64_t, Address, std::size_t)>;
  nb::class_<Weights>(m, "Lease")
      .def(
          "release", [](Weights& lease) { lease.release(); }, Unlocked())
      .def("addresses", [](const Weights& lease) {
        std::vector<Address> addresses;
        for (const DeviceTensor& tensor : lease.tensors())
          addresses.push_back(reinterpret_cast<Address>(tensor.data));
        return addresses;
      });

  nb::enum_<Submission>(m, "Submission")
      .value("MORE_MAY_FOLLOW", Submission::MoreMayFollow)
      .value("LAST", Submission::Last)
      .value("HOLD", Submission::Hold);

  nb::class_<Stash>(m, "Stash").def("release", [](Stash& stash) { stash.release(); });

  nb::class_<Engine> engines(m, "Engine");
  bind_adoption(m, engines);
  engines
      .def("__init__",
           [](Engine* self, const std::vector<UnitRow>& model, const Config& config,
              const World& world) {
             const nb::gil_scoped_release release;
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
             Address stream, Submission submission) {
            std::vector<const void*> gradients(addresses.size());
            std::transform(addresses.begin(), addresses.end(), gradients.begin(), pointer);
            engine.submit(unit, gradients, {pointer(stream)}, submission);
          },
          Unlocked())
      .def(
          "submit_held", [](Engine& engine) { engine.submit_held(); }, Unlocked())
      .def("put_away",
           [](Engine& engine, Address address, std::size_t bytes, Address stream, Id order) {
             const std::span buffer(static_cast<const std::byte*>(pointer(address)), bytes);
             return unlocked([&] {
               return engine.put_away(buffer, {pointer(stream)}, {order.first, order.second});
             });
           })
      .def("get_back",
           [](Engine& engine, const Stash& stash, Address address, std::size_t bytes,
              Address stream) {
             // The copy keeps the stash, should another thread release it meanwhile.
             unlocked([&, held = stash] {
               engine.get_back(held, {static_cast<std::byte*>(pointer(address)), bytes},
                               {pointer(stream)});
             });
           })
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
          "gradient_is_defined",
          [](const Engine& engine, Id id) {
            return engine.gradient_is_defined({id.first, id.second});
          },
          Unlocked())
      .def(
          "reset_optimizer",
          [](Engine& engine, const std::vector<Id>& ids) { engine.reset_optimizer(ids_of(ids)); },
          Unlocked())
      .def(
          "zero_grad",
          [](Engine& engine, const std::vector<Id>& ids, bool drop) {
            engine.zero_grad(ids_of(ids), drop ? Reset::Drop : Reset::Zero);
          },
          Unlocked())
      .def("read",
           [](Engine& engine, Id id, Field field, DType dtype, const HostBytes& out) {
             const nb::gil_scoped_release release;
             engine.read({id.first, id.second}, field, dtype, bytes_of(out));
           })
      .def("read_gradient",
           [](Engine& engine, Id id, DType dtype, const HostBytes& out, Address stream) {
             const nb::gil_scoped_release release;
             engine.read({id.first, id.second}, Field::Gradient, dtype, bytes_of(out), 0,
                         {pointer(stream)});
           })
      .def("grad_norms", on_stream<&Engine::grad_norms>, Unlocked())
      .def("write",
           [](Engine& engine, Id id, const HostBytes& values) {
             const nb::gil_scoped_release release;
             engine.write({id.first, id.second}, bytes_of(values));
           })
      .def("broadcast",
           [](Engine& engine, const HostBytes& bytes) {
             const nb::gil_scoped_release release;
             engine.broadcast(bytes_of(bytes));
           })
      .def(
          "step_count",
          [](const Engine& engine, Id id) {
            return engine.step_count({id.first, id.second});
          },
          Unlocked())
      .def("save",
           [](Engine& engine, const std::filesystem::path& directory, const nb::bytes& shared,
              const nb::bytes& own, const Progress& progress) {
             const Extras extras{{shared.c_str(), shared.size()}, {{own.c_str(), own.size()}}};
             unlocked([&] { engine.save(directory, extras, progress); });
           })
      .def("check_load", &Engine::check_load, Unlocked())
      .def("load", nb::overload_cast<CheckedLoad&, const Progress&>(&Engine::load), Unlocked())
      .def(
          "report",
          [](const Engine& engine, const std::optional<Machine>& assumed) {
            return engine.report(assumed).describe();
          },
          nb::arg().none(), Unlocked())
      .def("start_trace", &Engine::start_trace, Unlocked())
      .def("stop_trace", &Engine::stop_trace, Unlocked())
      .def("barrier", &Engine::barrier, Unlocked())
      .def("mean", &Engine::mean, Unlocked())
      .def("synchronize", &Engine::synchronize, Unlocked())
      .def("close", &Engine::close, Unlocked())
      .def("abort", &Engine::abort, Unlocked())
      .def("stats", stats_of)
      .def("device_memory", device_memory_of, nb::rv_policy::reference)
      .def_prop_ro("rank", &Engine::rank)
      .def_prop_ro("plan", &Engine::plan, nb::rv_policy::copy);
}

}  // namespace overspill::python
