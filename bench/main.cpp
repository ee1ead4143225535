// The C++ side of the benchmarks. It sets one up, and then answers each line of its input with a
// measurement, so that bench/run can alternate it with other programs.

#include <fmt/core.h>
#include <unistd.h>

#include <iostream>
#include <map>

#include "bench/paced.h"
#include "src/probe/loads.h"

namespace overspill::bench {
namespace {

using Arguments = std::vector<std::string>;

/// A request is a name, or `name=number`.
void serve(const std::map<std::string, std::function<double()>>& measurements,
           const std::map<std::string, double*>& knobs = {}) {
  std::cout.precision(12);
  std::cout << "ready" << std::endl;
  for (std::string name; std::cin >> name;) {
    const std::size_t equals = name.find('=');
    std::cout << (equals == std::string::npos
                      ? measurements.at(name)()
                      : *knobs.at(name.substr(0, equals)) = std::stod(name.substr(equals + 1)))
              << std::endl;
  }
}

void adam(const Arguments& arguments) {
  const DType dtype = arguments.at(1) == "fp32" ? DType::Float32 : DType::BFloat16;
  Config config;
  if (arguments.size() > 3) config.set("moments", arguments[3]);
  detail::AdamLoad load(parse_size(arguments.at(0)), dtype, std::stoi(arguments.at(2)), {}, -1,
                        config.moments);
  std::map<std::string, std::function<double()>> measurements{
      {"adam", [&] { return load.adam(); }}};
  if (config.moments == MomentType::Float32) {
    measurements["stream"] = [&] { return load.stream() / load.bytes_per_parameter(); };
  }
  serve(measurements);
  load.verify();
}

void nvme(const Arguments& arguments) {
  Config config{.nvme_dirs = {arguments.at(1)}, .io = IoBackend::IoUring};
  config.on_warning = [](const std::string& text) { fmt::print(stderr, "{}\n", text); };
  detail::DiskLoad load(config, parse_size(arguments.at(0)));
  serve({{"read", [&] { return load.run(detail::Mix::Read); }},
         {"write", [&] { return load.run(detail::Mix::Write); }},
         {"mixed", [&] { return load.run(detail::Mix::Both); }},
         {"latency", [&] { return load.latency(); }}});
}

/// Takes `key=value`: the engine's settings, and `unit` (once for each), `link`, `duplex`,
/// `device_bandwidth`, `forward`, `backward`, `clips`, `kept`, `threads`, `checkpoint`, and the
/// host's rates to plan with.
void paced(const Arguments& arguments) {
  PacedJob job;
  std::filesystem::path checkpoint;
  Machine host = assumed_machine({.device = DeviceKind::Cpu});
  host.nvme_capacity = 1ULL << 40;
  std::map<std::string, double*> knobs{{"forward", &job.forward_seconds},
                                       {"backward", &job.backward},
                                       {"link", &job.link},
                                       {"duplex", &job.duplex},
                                       {"device_bandwidth", &job.device_bandwidth},
                                       {"adam", &host.adam_parameters_per_second},
                                       {"memory", &host.host_bandwidth},
                                       {"read", &host.nvme_read},
                                       {"write", &host.nvme_write},
                                       {"latency", &host.nvme_latency}};
  job.config.on_warning = [](const std::string&) {};
  for (const std::string& argument : arguments) {
    const std::string key = argument.substr(0, argument.find('='));
    const std::string value = argument.substr(argument.find('=') + 1);
    const std::map<std::string, std::function<void()>> own{
        {"unit", [&] { job.units.push_back(parse_size(value)); }},
        {"kept", [&] { job.kept_bytes = parse_size(value); }},
        {"threads", [&] { job.threads = std::stoi(value); }},
        {"accumulate", [&] { job.accumulate = std::stoi(value); }},
        {"clips", [&] { job.clips = value == "1"; }},
        {"checkpoint", [&] { checkpoint = value; }}};
    if (knobs.contains(key)) {
      *knobs.at(key) = std::stod(value);
    } else {
      own.contains(key) ? own.at(key)() : job.config.set(key, value);
    }
  }
  job.assumed = host;
  PacedTrainer trainer(job);
  trainer.step();
  Engine& engine = trainer.engine();
  double steps = 2;
  const auto rate_of = [&](const auto& transfer) {
    const double seconds = detail::seconds_of(transfer);
    return static_cast<double>(Checkpoint(checkpoint).bytes()) / seconds;
  };
  knobs["forward"] = &trainer.job().forward_seconds;
  knobs["steps"] = &steps;
  serve({{"step", [&] { return trainer.steady_step_seconds(static_cast<int>(steps)); }},
         {"settle", [&] { return detail::seconds_of([&] { engine.synchronize(); }); }},
         {"predict", [&] { return trainer.predict(host).step_seconds; }},
         {"save", [&] { return rate_of([&] { engine.save(checkpoint); }); }},
         {"load",
          [&] {
            CheckedLoad checked = engine.check_load(checkpoint);
            return rate_of([&] { engine.load(checked); });
          }},
         {"group", [&] { return engine.plan().lockstep; }},
         {"pid", [] { return getpid(); }}},
        knobs);
  trainer.verify();
}

}  // namespace
}  // namespace overspill::bench

int main(int count, char** words) {
  using namespace overspill::bench;
  const std::map<std::string, void (*)(const Arguments&)> benchmarks{
      {"adam", adam}, {"nvme", nvme}, {"paced", paced}};
  if (count < 2 || !benchmarks.contains(words[1])) {
    fmt::print(
        stderr,
        "Usage: overspill_bench adam PARAMETERS DTYPE THREADS [MOMENTS] | nvme SIZE DIR | paced "
        "KEY=VALUE...\n");
    return 2;
  }
  try {
    benchmarks.at(words[1])({words + 2, words + count});
  } catch (const std::exception& error) {
    fmt::print(stderr, "overspill_bench: {}\n", error.what());
    return 1;
  }
}
