#pragma once

#include "tensorsmith/checkpoint.h"
#include "tensorsmith/device.h"
#include "tensorsmith/dtype.h"
#include "tensorsmith/error.h"
#include "tensorsmith/factories.h"
#include "tensorsmith/memory.h"
#include "tensorsmith/native.h"
#include "tensorsmith/ops.h"
#include "tensorsmith/safetensors.h"
#include "tensorsmith/stream.h"
#include "tensorsmith/tensor.h"
