#include <cmath>

#include "kernels/kernels.h"

namespace overspill::kernels {

AdamScalars adam_scalars(const AdamSettings& settings, std::uint64_t step, double gradient_scale) {
  const auto t = static_cast<double>(step);
  const auto round = [](double value) { return static_cast<float>(value); };
  const bool decoupled = settings.form == Form::AdamW;
  AdamScalars scalars{
      .gradient_scale = round(settings.maximize ? -gradient_scale : gradient_scale),
      .decay = decoupled ? round(1 - settings.lr * settings.weight_decay) : 1,
      .one_minus_beta1 = round(1 - settings.beta1),
      .beta1 = round(settings.beta1),
      .beta2 = round(settings.beta2),
      .one_minus_beta2 = round(1 - settings.beta2),
      .inverse_root_correction2 = round(1 / std::sqrt(1 - std::pow(settings.beta2, t))),
      .eps = round(settings.eps),
      .step_size = round(settings.lr),
      .coupled_decay = decoupled ? 0 : round(settings.weight_decay),
      .form = settings.form,
  };
  if (spec_of(settings.form).moments == 2) {
    scalars.step_size = round(settings.lr / (1 - std::pow(settings.beta1, t)));
  } else {
    // PyTorch starts SGD's buffer as a copy of the first gradient.
    scalars.one_minus_beta1 = step == 1 ? 1 : round(1 - settings.dampening);
  }
  return scalars;
}

}  // namespace overspill::kernels
