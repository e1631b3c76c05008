// The names of the storage formats, for the few files that mean a particular one.
#pragma once

#include "formats/row_formats.hpp"
