cmake_minimum_required(VERSION 3.16)
project(sum C)

find_package(MPI REQUIRED)
find_package(symheap 0.1 REQUIRED)

add_executable(sum sum.c)
target_link_libraries(sum symheap::symheap MPI::MPI_C)
