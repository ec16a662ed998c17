// The path by which all_reduce/double_tree.cuh includes the scopes.
#pragma once

#include "prims/scope.cuh"
