#pragma once

#include "overspill/config.h"
#include "overspill/dtype.h"
#include "overspill/engine.h"
#include "overspill/error.h"
#include "overspill/lease.h"
#include "overspill/model.h"
#include "overspill/plan.h"
#include "overspill/size.h"
#include "overspill/stats.h"
#include "overspill/stream.h"
#include "overspill/tier.h"
#include "overspill/world.h"
