// Batch normalisation without parameters, in training, on matrices whose columns are the channels.
#pragma once

#include "cpu/storage.h"

namespace fastpose::standardise {

using storage::Activations;

// y = (x - mean) / sqrt(variance + eps). Also writes each channel's mean and biased variance.
void forward(Activations x, Activations y, float* mean, float* variance, float eps, Index rows, Index channels,
             int threads);

void backward(Activations x, Activations dy, Activations dx, const float* mean, const float* variance, float eps,
              Index rows, Index channels, int threads);

}  // namespace fastpose::standardise
