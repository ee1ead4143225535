#include "overspill/world.h"

#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <optional>
#include <thread>

#include "offload/interrupt.h"
#include "overspill/error.h"

namespace overspill {
namespace {

namespace fs = std::filesystem;

/// A file for each key, which appears whole through a rename.
class DirectoryRendezvous final : public Rendezvous {
 public:
  DirectoryRendezvous(fs::path directory, std::string job)
      : directory_(std::move(directory)), job_(std::move(job)) {}

  void set(const std::string& key, const std::string& value) override {
    const fs::path draft = path_of(key + ".part");
    std::error_code error;
    fs::create_directories(directory_, error);
    const bool written = (std::ofstream(draft, std::ios::binary) << value).flush().good();
    if (written) fs::rename(draft, path_of(key), error);
    if (!written || error) {
      throw ConfigError(fmt::format("the directory '{}' cannot be written", directory_.string()));
    }
  }

  std::string get(const std::string& key, std::chrono::milliseconds timeout) override {
    const auto deadline = std::chrono::steady_clock::now() + timeout;
    const offload::InterruptWatch watch;
    while (std::chrono::steady_clock::now() < deadline) {
      if (watch.interrupted()) throw offload::interrupted_waiting_for("the other ranks to start");
      if (std::ifstream file{path_of(key), std::ios::binary}) {
        return {std::istreambuf_iterator<char>(file), {}};
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
    throw RankError(fmt::format("'{}' did not appear", path_of(key).string()));
  }

  void forget(const std::string& key) override {
    std::error_code ignored;
    fs::remove(path_of(key), ignored);
  }

 private:
  fs::path path_of(const std::string& key) const { return directory_ / (job_ + key); }

  fs::path directory_;
  std::string job_;
};

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::optional<int> number(const char* name) {
  const std::string text = variable(name);
  if (text.empty()) return std::nullopt;
  int value = 0;
  const char* end = text.data() + text.size();
  const auto [rest, error] = std::from_chars(text.data(), end, value);
  // Slurm writes such as "8(x2)" for the tasks on each node.
  if (error != std::errc{} || (rest != end && *rest != '(' && *rest != ',')) {
    throw ConfigError(fmt::format("The launcher's variable {} is '{}', not a number.", name, text));
  }
  return value;
}

struct Launcher {
  const char *rank, *size, *local_rank, *local_size;
  std::array<const char*, 3> job;  // Together they tell this job from the others of the machine.
};

// torchrun is first because it is often itself started by one of the others. Slurm's step
// variables are missing in a batch script that runs a program without srun.
constexpr std::array kLaunchers{
    Launcher{"RANK",
             "WORLD_SIZE",
             "LOCAL_RANK",
             "LOCAL_WORLD_SIZE",
             {"MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"}},
    Launcher{"OMPI_COMM_WORLD_RANK",
             "OMPI_COMM_WORLD_SIZE",
             "OMPI_COMM_WORLD_LOCAL_RANK",
             "OMPI_COMM_WORLD_LOCAL_SIZE",
             {"PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports", "PMIX_SERVER_URI2"}},
    Launcher{"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", {"PMI_JOBID", "", ""}},
    Launcher{"SLURM_PROCID",
             "SLURM_STEP_NUM_TASKS",
             "SLURM_LOCALID",
             "SLURM_STEP_TASKS_PER_NODE",
             {"SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"}},
};

std::string job_prefix(const Launcher& launcher, bool one_machine) {
  std::string identity;
  for (const char* name : launcher.job) identity += variable(name);
  if (identity.empty() && one_machine) identity = std::to_string(getppid());
  return fmt::format("{:016x}-", std::hash<std::string>{}(identity));
}

/// Only this user can write there, so nobody else can pose as a rank.
fs::path private_directory() {
  fs::path directory = fs::temp_directory_path() / fmt::format("overspill-{}", geteuid());
  mkdir(directory.c_str(), 0700);
  struct stat facts {};
  if (lstat(directory.c_str(), &facts) != 0 || !S_ISDIR(facts.st_mode) ||
      facts.st_uid != geteuid()) {
    throw ConfigError(
        fmt::format("'{}' is not a directory of this user. Name another in OVERSPILL_RENDEZVOUS.",
                    directory.string()));
  }
  return directory;
}

}  // namespace

std::shared_ptr<Rendezvous> Rendezvous::in_directory(const fs::path& directory) {
  return std::make_shared<DirectoryRendezvous>(directory, "");
}

World World::from_environment() {
  for (const Launcher& launcher : kLaunchers) {
    const std::optional<int> rank = number(launcher.rank);
    const std::optional<int> size = number(launcher.size);
    if (!rank || !size) continue;
    // Under srun, MPI's variables come with Slurm's local ones.
    const Launcher& slurm = kLaunchers.back();
    const bool srun =
        &launcher != kLaunchers.data() && !number(launcher.local_rank) && number(slurm.local_rank);
    const Launcher& local = srun ? slurm : launcher;
    World world{*rank, *size, number(local.local_rank).value_or(*rank), nullptr};
    if (*size <= 1) return world;

    const std::optional<int> local_size = number(local.local_size);
    const std::string address = variable("MASTER_ADDR");
    const bool one_machine =
        local_size ? *local_size == *size
                   : address.empty() || address == "localhost" || address.starts_with("127.");
    const std::string shared = variable("OVERSPILL_RENDEZVOUS");
    if (!shared.empty() || one_machine) {
      world.rendezvous = std::make_shared<DirectoryRendezvous>(
          shared.empty() ? private_directory() : fs::path(shared), job_prefix(local, one_machine));
    }
    return world;
  }
  return {};
}

}  // namespace overspill
