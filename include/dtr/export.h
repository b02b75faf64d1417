#pragma once

#define DTR_API __attribute__((visibility("default")))
