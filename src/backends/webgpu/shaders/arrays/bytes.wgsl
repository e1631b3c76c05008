// Bytes at any alignment, to read.
#include arrays/words
#include arrays/any_word
