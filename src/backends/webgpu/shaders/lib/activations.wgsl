// The two choices of every kernel that works on arrays of the caller's floating-point type.
#option DTYPE float32 float16 bfloat16
#option ACCESS aligned unaligned
#include dtypes/${DTYPE}
