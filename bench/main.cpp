// The C++ side of the benchmarks. It sets one up, and then answers each line of its input with a
// measurement, so that bench/run can alternate it with other programs.

#include <fmt/core.h>

#include <iostream>
#include <map>

#include "overspill/overspill.h"
#include "src/probe/loads.h"

namespace overspill::bench {
namespace {

using Arguments = std::vector<std::string>;

void serve(const std::map<std::string, std::function<double()>>& measurements) {
  std::cout << "ready" << std::endl;
  for (std::string name; std::cin >> name;) std::cout << measurements.at(name)() << std::endl;
}

void adam(const Arguments& arguments) {
  const DType dtype = arguments.at(1) == "fp32" ? DType::Float32 : DType::BFloat16;
  detail::AdamLoad load(parse_size(arguments.at(0)), dtype, std::stoi(arguments.at(2)));
  serve({{"adam", [&] { return load.adam(); }},
         {"stream", [&] { return load.stream() / load.bytes_per_parameter(); }}});
  load.verify();
}

void nvme(const Arguments& arguments) {
  Config config{.nvme_dirs = {arguments.at(1)}, .io = IoBackend::IoUring};
  config.on_warning = [](const std::string& text) { throw Error(text); };
  detail::DiskLoad load(config, parse_size(arguments.at(0)));
  serve({{"read", [&] { return load.run(detail::Mix::Read); }},
         {"write", [&] { return load.run(detail::Mix::Write); }},
         {"mixed", [&] { return load.run(detail::Mix::Both); }}});
}

}  // namespace
}  // namespace overspill::bench

int main(int count, char** words) {
  using namespace overspill::bench;
  const std::map<std::string, void (*)(const Arguments&)> benchmarks{{"adam", adam},
                                                                     {"nvme", nvme}};
  if (count < 2 || !benchmarks.contains(words[1])) {
    fmt::print(stderr, "Usage: overspill_bench adam PARAMETERS DTYPE THREADS | nvme SIZE DIR\n");
    return 2;
  }
  try {
    benchmarks.at(words[1])({words + 2, words + count});
  } catch (const std::exception& error) {
    fmt::print(stderr, "overspill_bench: {}\n", error.what());
    return 1;
  }
}
