cmake_minimum_required(VERSION 3.25)
project(train_transformer LANGUAGES CXX)

find_package(shardwright 0.1 REQUIRED)

add_executable(train train.cpp)
target_link_libraries(train PRIVATE shardwright::shardwright)
