file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(dtr_engine STATIC ${sources})
target_include_directories(dtr_engine PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(dtr_engine PRIVATE dtr_warnings)

# What each operator runs is a unit of its own, as the runtime may compile it again by a profile.
set(on_the_path ${sources})
list(FILTER on_the_path INCLUDE REGEX
     "/(engine|evictor|follower|graph|idle_constants|online|planned|ranked|recorder|replays|residency)\\.cpp")
set_source_files_properties(${sources} PROPERTIES UNITY_GROUP off_the_path)
set_source_files_properties(${on_the_path} PROPERTIES UNITY_GROUP on_the_path)
set_target_properties(dtr_engine PROPERTIES UNITY_BUILD_MODE GROUP DTR_ON_THE_PATH "${on_the_path}")
