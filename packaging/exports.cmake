# Sets `exports` to the functions that the C header declares: all that a library may make global.
set(header "${CMAKE_CURRENT_LIST_DIR}/../include/custom_sdpa.h")
file(STRINGS "${header}" declarations REGEX "^[a-z]")
string(REGEX MATCHALL "custom_sdpa_[a-z0-9_]+\\(" exports "${declarations}")
string(REPLACE "(" "" exports "${exports}")
