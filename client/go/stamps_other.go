//go:build !unix

package pannier

import (
	"context"

	pb "pannier/v1"
)

// mapStampFile finds no file, since no sidecar runs on this system.
func mapStampFile(context.Context, *pb.StampFile) *stampFile { return nil }
