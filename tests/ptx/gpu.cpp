#include "tests/ptx/gpu.h"

#include <algorithm>

namespace overspill::ptx {
namespace {

Gpu* current_gpu = nullptr;

std::map<std::string, Module>& added_modules() {
  static std::map<std::string, Module> all;
  return all;
}

void require(bool holds, const char* fault) {
  if (!holds) throw Fault(fault);
}

bool holds(std::size_t size, u64 offset, std::size_t bytes) {
  return offset <= size && bytes <= size - offset;
}

void require_aligned(u64 address, std::size_t bytes) {
  require((address & (bytes - 1)) == 0, "a misaligned access");
}

}  // namespace

bool add_module(const Translation& translation) {
  Module& module = added_modules()[translation.name];
  for (const Kernel& kernel : translation.kernels) module.kernels.emplace(kernel.name, kernel);
  module.unknown.assign(translation.unknown.begin(), translation.unknown.end());
  return true;
}

const std::map<std::string, Module>& modules() {
  return added_modules();
}

void unknown(const char* instruction) {
  throw Fault(std::string("an unknown instruction: ") + instruction);
}

std::byte* Thread::param(Use use, u64 address, std::size_t bytes) const {
  require_aligned(address, bytes);
  require(use == Use::Load && holds(gpu->argument_.size(), address, bytes),
          "an access outside the kernel's argument");
  return &gpu->argument_[address];
}

std::byte* Thread::global(Use, u64 address, std::size_t bytes) const {
  require_aligned(address, bytes);
  for (Gpu::Array& array : gpu->arrays_) {
    const u64 offset = address - reinterpret_cast<u64>(array.bytes.data());
    if (!holds(array.bytes.size(), offset, bytes)) continue;
    array.narrowest = std::min(array.narrowest, bytes);
    return &array.bytes[offset];
  }
  throw Fault("an access outside the arrays");
}

/// Threads run in turn here, and in any order on a GPU. So two of them may use the same byte in
/// one phase only if both read it.
std::byte* Thread::shared(Use use, u64 address, std::size_t bytes) const {
  address = static_cast<u32>(address);
  require_aligned(address, bytes);
  require(holds(gpu->shared_.size(), address, bytes), "an access outside shared memory");
  const u64 now = gpu->phase_;
  for (Gpu::History& byte : std::span(&gpu->histories_[address], bytes)) {
    require(byte.written_in != now || byte.writer == index, "a race: no barrier follows a store");
    const bool read_by_others = byte.read_in == now && byte.reader != index;
    if (use == Use::Load) {
      require(byte.written_in != 0, "a race: a load comes before any store");
      byte.read_in = now;
      byte.reader = read_by_others ? Gpu::History::kSeveral : index;
    } else {
      require(!read_by_others, "a race: no barrier follows a load");
      byte.written_in = now;
      byte.writer = index;
    }
  }
  return &gpu->shared_[address];
}

Gpu::Gpu(const std::string& module, u64 mutant) : module_(modules().at(module)), mutant_(mutant) {
  current_gpu = this;
}

Gpu::~Gpu() {
  current_gpu = nullptr;
}

Gpu& Gpu::current() {
  require(current_gpu != nullptr, "a call of CUDA without a Gpu");
  return *current_gpu;
}

void Gpu::map(const std::vector<std::span<std::byte>>& arrays) {
  arrays_.clear();
  for (const std::span<std::byte> bytes : arrays) arrays_.push_back({bytes});
}

void Gpu::launch(const std::string& name, unsigned grid_x, unsigned grid_y, unsigned threads,
                 const void* argument) {
  require(module_.kernels.contains(name), "a kernel that was not translated");
  const Kernel& kernel = module_.kernels.at(name);
  require(grid_x > 0 && grid_y > 0 && grid_y < 65536, "an invalid grid");
  require(threads > 0 && threads <= kernel.most_threads, "an invalid block");
  launched_.insert(name);
  const auto* start = static_cast<const std::byte*>(argument);
  argument_.assign(start, start + kernel.argument_bytes);
  shared_.resize(kernel.shared_bytes);
  registers_.resize(std::max(registers_.size(), threads * kernel.registers), ~u64{0});
  std::vector<Thread> block(threads);
  for (u64 y = 0; y < grid_y; ++y) {
    for (u64 x = 0; x < grid_x; ++x) {
      for (u64 i = 0; i < threads; ++i) block[i] = {this, i, x, y, grid_x, mutant_};
      run_block(kernel, block);
    }
  }
}

void Gpu::run_block(const Kernel& kernel, std::vector<Thread>& threads) {
  histories_.assign(kernel.shared_bytes, {});
  while (threads.front().barrier != kFinished) {
    ++phase_;
    for (Thread& thread : threads) {
      thread.barrier = kernel.run(thread, &registers_[thread.index * kernel.registers]);
      require(thread.barrier == threads.front().barrier, "a barrier that not all threads reach");
    }
  }
}

}  // namespace overspill::ptx
