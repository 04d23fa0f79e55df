cmake_minimum_required(VERSION 3.25)
project(habits LANGUAGES CXX)

find_package(shardwright REQUIRED)
add_executable(habits habits.cpp)
target_link_libraries(habits PRIVATE shardwright::shardwright)
