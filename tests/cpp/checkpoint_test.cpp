// Saves that are torn, refused or damaged.

#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <mutex>
#include <set>

#include "overspill/interrupt.h"
#include "src/checkpoint/directory.h"
#include "src/files/block_reader.h"
#include "src/files/block_writer.h"
#include "src/settings/json.h"
#include "tests/cpp/support/faulty_queue.h"
#include "tests/cpp/support/rig.h"

namespace overspill::test {
namespace {

namespace fs = std::filesystem;

fs::path file_of(const nvme::IoRequest& request) {
  return fs::read_symlink("/proc/self/fd/" + std::to_string(request.file));
}

std::set<std::string> names_in(const fs::path& directory) {
  std::set<std::string> names;
  for (const auto& entry : fs::directory_iterator(directory)) names.insert(entry.path().filename());
  return names;
}

void flip_byte(const fs::path& path, std::uint64_t at) {
  std::fstream file(path, std::ios::binary | std::ios::in | std::ios::out);
  const int byte = file.seekg(static_cast<std::streamoff>(at)).get();
  file.seekp(static_cast<std::streamoff>(at)).put(static_cast<char>(byte ^ 1));
}

/// Each step lowers every weight by one, so a weight tells which save it is from.
class Saves : public testing::Test {
 protected:
  Engine open(const Fault& fault = {}, const World& world = {}) const {
    Engine engine = detail::Backends{.wrap_queue = fault ? with_fault(fault) : nullptr}.open(
        model_, config_, world);
    engine.load_weights([](TensorId, std::uint64_t, std::span<std::byte> out) {
      std::fill(out.begin(), out.end(), std::byte{0});
    });
    return engine;
  }

  void submit(Engine& engine) const {
    for (std::size_t unit = 0; unit < model_.size(); ++unit) {
      Gradients gradients = engine.gradients(unit);
      const std::span<float> values = gradients.get<float>(0);
      std::fill(values.begin(), values.end(), 1.0F);
      engine.submit(std::move(gradients));
    }
  }

  void step(Engine& engine) const {
    submit(engine);
    engine.step(std::array{Group{trainable_tensors(model_), 1, 0, 0, 1e-15, 0}});
  }

  static float weight_of(Engine& engine) {
    float weight = 0;
    engine.read({1, 0}, Field::Weight, DType::Float32,
                std::as_writable_bytes(std::span(&weight, 1)));
    return weight;
  }

  static float weight_in(const fs::path& directory) {
    const Checkpoint checkpoint(directory);
    checkpoint.verify();
    float weight = 0;
    checkpoint.read("b", Field::Weight, DType::Float32,
                    std::as_writable_bytes(std::span(&weight, 1)), 4);
    return weight;
  }

  void save_first() const {
    Engine engine = open();
    step(engine);
    engine.save(place_);
  }

  void rewrite_manifest(const std::string& old, const std::string& replacement) const {
    std::string text = detail::read_small_file(place_ / "manifest.json", 1 << 20);
    text.replace(text.find(old), old.size(), replacement);
    std::ofstream(place_ / "manifest.json")
        << detail::seal_manifest("{" + text.substr(text.find('\n')));
  }

  Scratch scratch_;
  fs::path place_ = scratch_.path() / "runs/last";
  ModelSpec model_{{"a", {{"a", {400'001}}}}, {"b", {{"b", {5}}}}};
  Config config_{.stage = 3, .device = DeviceKind::Cpu, .timeout = 60};
};

TEST_F(Saves, AFaultAtAnyRequestIsRaisedOnAllRanksAndHarmsNothing) {
  save_first();
  const std::set<std::string> first = names_in(place_);
  on_ranks(2, [&](const World& world) {
    std::atomic<int> countdown = -1;
    int error = EIO;
    Engine engine = open(
        [&](nvme::IoRequest& request, std::uint64_t) {
          if (countdown-- == 0) report_instead(request, -error);
          return true;
        },
        world);
    step(engine);
    step(engine);
    // Rank 1 writes two blocks and syncs. Rank 0 goes on to the manifest and the directory.
    for (const auto& [rank, requests] : {std::pair{1, 3}, {0, 7}}) {
      for (int request = 0; request < requests; ++request) {
        countdown = world.rank == rank ? request : -1;
        error = request % 2 == 0 ? EIO : ENOSPC;
        EXPECT_TRUE(throws<IoError>([&] { engine.save(place_); },
                                    {place_.string(), std::generic_category().message(error)}));
        const bool renamed = request == 6;
        EXPECT_EQ(weight_in(place_), renamed ? -2 : -1);
        EXPECT_TRUE(world.rank > 0 || renamed || names_in(place_) == first);
        engine.mean(0);
      }
    }
    step(engine);
    engine.save(place_);
    engine.close();
  });
  EXPECT_EQ(weight_in(place_), -3);
  EXPECT_EQ(names_in(place_).size(), 3);
}

TEST_F(Saves, ShortAndInterruptedTransfersAreCompleted) {
  const Fault fault = [](nvme::IoRequest& request, std::uint64_t number) {
    request.buffer = request.buffer.first(std::min<std::size_t>(request.buffer.size(), 1 << 19));
    if (number % 3 == 1) report_instead(request, -EINTR);
    return true;
  };
  Engine engine = open(fault);
  step(engine);
  engine.save(place_, {"ours", "mine"});
  Engine other = open(fault);
  const Extras extras = other.load(place_);
  EXPECT_EQ(weight_of(other), -1);
  EXPECT_EQ(extras.shared, "ours");
  EXPECT_EQ(extras.own, "mine");
}

TEST_F(Saves, ADriveThatNeverAnswersIsAnError) {
  save_first();
  config_.timeout = 0.5;
  std::vector<nvme::IoRequest> held;
  Engine engine = open([&](nvme::IoRequest& request, std::uint64_t) {
    held.push_back(std::move(request));
    return false;
  });
  [[maybe_unused]] const LeaksAreExpected stuck_buffers{};
  EXPECT_TRUE(throws<IoError>([&] { engine.save(place_); }, {"not answered", place_.string()}));
  EXPECT_TRUE(throws<IoError>([&] { engine.load(place_); }, {"not answered"}));
  EXPECT_EQ(weight_in(place_), -1);
}

TEST_F(Saves, AnInterruptEndsTheWaitForASilentDriveAndTheEngineGoesOn) {
  save_first();
  std::vector<nvme::IoRequest> held;
  bool is_silent = true;
  Engine engine = open([&](nvme::IoRequest& request, std::uint64_t) {
    if (!is_silent) return true;
    held.push_back(std::move(request));
    interrupt();
    return false;
  });
  [[maybe_unused]] const LeaksAreExpected stuck_buffers{};
  EXPECT_TRUE(throws<InterruptedError>([&] { engine.save(place_); }, {"checkpoint's drive"}));
  EXPECT_TRUE(throws<InterruptedError>([&] { engine.load(place_); }, {"checkpoint's drive"}));
  is_silent = false;
  engine.load(place_);
  EXPECT_EQ(weight_of(engine), -1);
}

TEST_F(Saves, APowerCutAtAnyRequestLeavesOneSaveOrTheOther) {
  save_first();
  std::mutex mutex;
  std::set<ino_t> unsynced;
  std::set<std::string> durable_names = names_in(place_);
  std::set<float> seen;
  const auto inode = [](const fs::path& path) {
    struct stat facts {};
    stat(path.c_str(), &facts);
    return facts.st_ino;
  };
  // The worst case: a rename has reached the drive, and nothing else that was not synced.
  const auto cut_power = [&] {
    const Scratch after;
    for (const std::string& name : names_in(place_)) {
      if (name != "manifest.json" && !durable_names.contains(name)) continue;
      fs::copy_file(place_ / name, after.path() / name);
      if (unsynced.contains(inode(place_ / name))) fs::resize_file(after.path() / name, 0);
    }
    seen.insert(weight_in(after.path()));
  };
  Engine engine = open([&](nvme::IoRequest& request, std::uint64_t) {
    const std::lock_guard lock(mutex);
    cut_power();
    if (request.direction == nvme::Direction::Write) unsynced.insert(inode(file_of(request)));
    if (request.direction == nvme::Direction::Sync) unsynced.erase(inode(file_of(request)));
    if (fs::equivalent(file_of(request), place_)) durable_names = names_in(place_);
    return true;
  });
  step(engine);
  step(engine);
  engine.save(place_);
  EXPECT_EQ(seen, (std::set{-2.0F, -1.0F}));
  EXPECT_FALSE(durable_names.contains("manifest.json.part"));
  EXPECT_TRUE(unsynced.empty());
}

TEST_F(Saves, DamageIsRefusedWithTheFilesNameAndUnsavedStepsSurviveIt) {
  save_first();
  Engine trained = open();
  step(trained);
  step(trained);
  for (const std::string& name : names_in(place_)) {
    const fs::path file = place_ / name;
    const std::uint64_t size = fs::file_size(file);
    const auto expect_refusal = [&] {
      EXPECT_TRUE(throws<CheckpointError>([&] { weight_in(place_); }, {name}));
      EXPECT_TRUE(throws<CheckpointError>([&] { trained.load(place_); }, {name}));
      EXPECT_EQ(weight_of(trained), -2);
    };
    for (const std::uint64_t at : {std::uint64_t{0}, std::uint64_t{12}, size / 2, size - 1}) {
      flip_byte(file, at);
      expect_refusal();
      flip_byte(file, at);
    }
    fs::rename(file, scratch_.path() / "away");
    expect_refusal();
    fs::copy_file(scratch_.path() / "away", file);
    fs::resize_file(file, size - 1);
    expect_refusal();
    fs::rename(scratch_.path() / "away", file);
  }
  trained.load(place_);
  EXPECT_EQ(weight_of(trained), -1);
}

TEST_F(Saves, WeightsThatWereJustSavedSurviveDamageToThatSave) {
  Engine engine = open();
  step(engine);
  engine.save(place_);
  flip_byte(place_ / *names_in(place_).rbegin(), 3'000'000);
  EXPECT_TRUE(throws<CheckpointError>([&] { engine.load(place_); }));
  step(engine);
  EXPECT_EQ(weight_of(engine), -2);
}

TEST_F(Saves, AnExceptionFromProgressLeavesTheOldWeightsOrTheNewOnes) {
  save_first();
  Engine engine = open();
  for (const auto& [share, weight] : {std::pair{0.0, 0.0F}, {0.5, -1.0F}}) {
    const Progress stop = [share = share](std::uint64_t done, std::uint64_t total) {
      if (static_cast<double>(done) > share * static_cast<double>(total)) throw Error("Stop.");
    };
    EXPECT_TRUE(throws<Error>([&] { engine.load(place_, stop); }, {"Stop."}));
    EXPECT_EQ(weight_of(engine), weight);
  }
}

TEST_F(Saves, ALoadOfTheWeightsKeepsTheMomentsAndTheStepCounts) {
  save_first();
  Engine engine = open();
  for (int i = 0; i < 3; ++i) {
    submit(engine);
    engine.step(std::array{Group{trainable_tensors(model_), 1, 0.5, 0.5, 1e-15, 0}});
  }
  CheckedLoad checked = engine.check_load(place_, LoadScope::Weights);
  engine.load(checked);
  float moment = 0;
  engine.read({1, 0}, Field::ExpAvg, DType::Float32, std::as_writable_bytes(std::span(&moment, 1)));
  EXPECT_EQ(moment, 0.875);
  EXPECT_EQ(engine.step_count({1, 0}), 3);
  EXPECT_EQ(weight_of(engine), -1);
}

TEST_F(Saves, PartsOfATensorAreOneTensorInCheckpointsAndWeightFiles) {
  const auto part = [](const char* name, std::uint64_t first, std::uint64_t count) {
    return UnitSpec{name, {{.name = name, .shape = {count}, .rows = Rows{"b", first}}}};
  };
  const ModelSpec whole = model_;
  const ModelSpec parts{whole[0], part("late", 2, 3), part("early", 0, 2)};
  const auto values_of = [](Engine& engine, std::size_t unit, std::size_t count) {
    std::vector<float> values(count);
    engine.read({unit, 0}, Field::Weight, DType::Float32,
                std::as_writable_bytes(std::span(values)));
    return values;
  };
  const std::vector<float> expected{0, 1, 2, 3, 4};
  Engine first = open();
  first.write({1, 0}, std::as_bytes(std::span(expected)));
  first.save(place_);

  model_ = parts;
  Engine split = open();
  split.load(place_);
  EXPECT_EQ(values_of(split, 1, 3), (std::vector<float>{2, 3, 4}));
  split.save(place_);
  split.export_weights(scratch_.path() / "export");
  Engine from_files(parts, config_);
  from_files.load_weights(scratch_.path() / "export");
  EXPECT_EQ(values_of(from_files, 1, 3), (std::vector<float>{2, 3, 4}));
  EXPECT_EQ(values_of(from_files, 2, 2), (std::vector<float>{0, 1}));

  Engine joined(whole, config_);
  joined.load(place_);
  EXPECT_EQ(values_of(joined, 1, 5), expected);
  const ModelSpec with_a_gap{part("early", 0, 2), part("late", 3, 2)};
  EXPECT_TRUE(throws<ConfigError>([&] { Engine(with_a_gap, config_); }, {"'late'", "row 2"}));
}

TEST_F(Saves, AttachmentsAreVerifiedButNotNeededByALoad) {
  save_first();
  fs::create_directory(place_ / "notes");
  std::ofstream(place_ / "notes/a") << "text";
  EXPECT_TRUE(throws<UsageError>([&] { Checkpoint::attach(place_, {"../a"}); }, {"inside"}));
  Checkpoint::attach(place_, {"notes/a"});
  EXPECT_EQ(weight_in(place_), -1);
  flip_byte(place_ / "notes/a", 2);
  EXPECT_TRUE(throws<CheckpointError>([&] { weight_in(place_); }, {"notes/a", "checksum"}));
  Checkpoint(place_).verify_attachments("other/");
  Engine engine = open();
  engine.load(place_);
  EXPECT_EQ(weight_of(engine), -1);
}

TEST_F(Saves, DamageAfterTheCheckLeavesAnEngineThatRefusesWorkUntilALoadSucceeds) {
  save_first();
  const fs::path file = place_ / *names_in(place_).rbegin();
  Engine engine = open();
  CheckedLoad checked = engine.check_load(place_);
  flip_byte(file, 3'000'000);
  EXPECT_TRUE(throws<CheckpointError>([&] { engine.load(checked); }));
  EXPECT_TRUE(throws<UsageError>([&] { engine.fetch(0); }, {"a load has failed"}));
  EXPECT_TRUE(throws<UsageError>([&] { engine.save(place_); }));
  flip_byte(file, 3'000'000);
  engine.load(place_);
  EXPECT_EQ(weight_of(engine), -1);
}

TEST_F(Saves, WhatCannotBeSavedOrLoadedExactlyIsRefused) {
  save_first();
  Engine engine = open();
  submit(engine);
  EXPECT_TRUE(throws<UsageError>([&] { engine.save(place_); }, {"gradients", "step()"}));
  engine.zero_grad();
  EXPECT_TRUE(throws<UsageError>([&] { engine.save(place_, {}, [&](auto...) { engine.stats(); }); },
                                 {"callback"}));
  std::ofstream(scratch_.path() / "manifest.json") << "{}";
  EXPECT_TRUE(throws<CheckpointError>([&] { engine.save(scratch_.path()); }, {"no checkpoint"}));
  EXPECT_TRUE(throws<IoError>([&] { detail::SaveDirectory(place_, 1e18); }, {"short by 1"}));
  {
    const detail::SaveDirectory other_job(place_, 0);
    EXPECT_TRUE(throws<IoError>([&] { engine.save(place_); }, {"Another job"}));
  }
  model_[1].tensors[0].shape = {5, 1};
  EXPECT_TRUE(throws<CheckpointError>([&] { open().load(place_); }, {"'b' as fp32 [5]"}));
  model_.pop_back();
  EXPECT_TRUE(
      throws<CheckpointError>([&] { open().load(place_); }, {"'b', which the model lacks"}));
  EXPECT_EQ(weight_in(place_), -1);
}

TEST_F(Saves, TheLatestIsTheNewestCompleteOneButNeverOneBeforeANewerFormat) {
  const fs::path root = place_.parent_path();
  EXPECT_EQ(Checkpoint::latest(root), std::nullopt);
  Engine engine = open();
  for (const char* name : {"z", "last", "a"}) engine.save(root / name);
  fs::create_directory(root / "begun");
  EXPECT_EQ(Checkpoint::latest(root), root / "a");
  fs::remove(root / "a" / *names_in(root / "a").rbegin());
  std::string warning;
  EXPECT_EQ(Checkpoint::latest(root, [&](const std::string& text) { warning = text; }), place_);
  EXPECT_NE(warning.find("/a/state-"), std::string::npos);
  Checkpoint::remove(root / "z");
  EXPECT_FALSE(fs::exists(root / "z"));
  rewrite_manifest("\"version\": 1", "\"version\": 4");
  EXPECT_TRUE(throws<CheckpointError>([&] { Checkpoint::latest(root); }, {"version 4", "Upgrade"}));
}

TEST_F(Saves, NamesCannotLeaveTheirDirectoryAndAbsurdFilesAreRefused) {
  save_first();
  rewrite_manifest("\"state-", "\"../last/state-");
  EXPECT_TRUE(throws<CheckpointError>([&] { weight_in(place_); }, {"outside its directory"}));
  std::ofstream(place_ / "model.safetensors.index.json") << R"({"weight_map": {"a": ".."}})";
  EXPECT_TRUE(throws<CheckpointError>([&] { Engine(model_, config_).load_weights(place_); },
                                      {"outside its directory"}));
  fs::resize_file(place_ / "manifest.json", 100'000'001);
  EXPECT_TRUE(throws<CheckpointError>([&] { weight_in(place_); }, {"longer than 100000000"}));
  EXPECT_TRUE(throws<ConfigError>([&] { config_.set_json(std::string(900'000, '[')); }, {"32"}));
}

TEST(Loads, KeepTheDriveBusyWhileOneBlockIsLate) {
  constexpr std::uint64_t kBlocks = 24;
  const Scratch scratch;
  std::string text;
  for (std::uint64_t i = 0; i < kBlocks; ++i)
    text.append(detail::kBlockBytes, static_cast<char>(i));
  detail::BlockRing ring({}, text.size());
  detail::BlockWriter writer(ring, scratch.path() / "file", text.size());
  writer.append(std::as_bytes(std::span(text)));

  // The first block ends only once the last has been asked for.
  std::optional<nvme::IoRequest> first;
  const Fault hold_first = [&](nvme::IoRequest& request, std::uint64_t number) {
    if (number == kBlocks - 1) {
      first->done(pread(first->file, first->buffer.data(), first->buffer.size(), 0));
    }
    if (number == 0) first = std::move(request);
    return number > 0;
  };
  const detail::FileIo io{.timeout = std::chrono::seconds(30),
                          .wrap_queue = with_fault(hold_first)};
  detail::BlockReader reader(io, scratch.path(), {writer.finish()});
  EXPECT_TRUE(reader.text({0, 0, text.size()}) == text);
}

}  // namespace
}  // namespace overspill::test
