// The one home of inline PTX.
#pragma once
