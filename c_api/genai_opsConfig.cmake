# Gives the target genai_ops::genai_ops.
include("${CMAKE_CURRENT_LIST_DIR}/genai_opsTargets.cmake")
