// Elements of the dtype at any alignment, to read.
#include arrays/bytes
#include arrays/any_quad
