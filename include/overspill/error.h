#pragma once

#include <stdexcept>

namespace overspill {

/// Base of everything that the library throws. Messages give the cause and the remedy.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A setting, a model description or an argument is wrong.
class ConfigError : public Error {
 public:
  using Error::Error;
};

/// The job does not fit its budgets or the machine.
class CapacityError : public Error {
 public:
  using Error::Error;
};

/// A call that the engine cannot honour in its present state.
class UsageError : public Error {
 public:
  using Error::Error;
};

/// Gradients held an infinity or a NaN, and skipping the step was not an option.
class NonFiniteError : public Error {
 public:
  using Error::Error;
};

/// A drive or a file system failed.
class IoError : public Error {
 public:
  using Error::Error;
};

/// Stored weights are missing or damaged, or do not match the model.
class CheckpointError : public Error {
 public:
  using Error::Error;
};

/// The GPU or its driver failed.
class DeviceError : public Error {
 public:
  using Error::Error;
};

/// Another rank failed, died, stopped answering or made different calls.
class RankError : public Error {
 public:
  using Error::Error;
};

/// Nothing made progress for `Config::timeout` seconds.
class TimeoutError : public Error {
 public:
  using Error::Error;
};

/// A call made no progress after `interrupt`, and gave up.
class InterruptedError : public Error {
 public:
  using Error::Error;
};

}  // namespace overspill
