#pragma once

// One thread's share of each kernel, on the best SIMD target that the CPU has.

#include "kernels/kernels.h"

namespace overspill::kernels::simd {

void adamw(const AdamArrays& arrays, const AdamSegment& segment);
void accumulate(const Accumulation& piece);

/// Returns the sum of squares of one block.
double sum_squares(const void* values, DType dtype, std::size_t count);

/// As memcpy, but large copies bypass the caches, which saves reading what they overwrite.
void copy(void* to, const void* from, std::size_t bytes);

/// Such as "AVX2".
const char* target_name();

}  // namespace overspill::kernels::simd
