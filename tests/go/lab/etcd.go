package lab

import (
	"net/url"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"
)

// startEtcd runs a current etcd in this process, and returns its URL. Streaming lists need its
// progress notifications.
func startEtcd(t testing.TB) string {
	clients := []url.URL{{Scheme: "http", Host: FreeAddress(t)}}
	peers := []url.URL{{Scheme: "http", Host: FreeAddress(t)}}
	config := embed.NewConfig()
	config.Dir = t.TempDir()
	config.ListenClientUrls = clients
	config.AdvertiseClientUrls = clients
	config.ListenPeerUrls = peers
	config.AdvertisePeerUrls = peers
	config.InitialCluster = config.InitialClusterFromName(config.Name)
	config.UnsafeNoFsync = true
	config.WatchProgressNotifyInterval = time.Second
	config.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zap.NewNop())

	etcd, err := embed.StartEtcd(config)
	require.NoError(t, err)
	t.Cleanup(etcd.Close)
	<-etcd.Server.ReadyNotify()
	return clients[0].String()
}
