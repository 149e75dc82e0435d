# yaml-language-server: $schema=schema.json
# The timeouts, sizes and quotas, each with its default. Copy only those that you need to change.
# docs/reference/configuration.md has the other keys.
apiVersion: fleetgate.dev/v1
kind: ProxyConfig
tls: {certFile: tls.crt, keyFile: tls.key}
sources: {capi: {}}

# threads: 2                      # that forward requests, at most 255; the default is the CPUs available

management:
  timeout: 5s                     # one call, and a review's wait for its turn; a page of a list gets twice as long at each try, up to a minute
  syncTimeout: 30s                # how long a source or Secret that cannot be read keeps a new replica unready
  watchTimeout: 30s               # from 1s to 290s; a silent connection is noticed after this plus timeout
  maxConcurrentCalls: 32          # in each of five queues, at most 255; one user gets a quarter of a queue
  staleAnswersFor: 5m             # how long past its lifetime a review is used while reviews fail
  discoveryInterval: 10s          # how often to look for a missing CRD
  # serveUnwatchedFor: 1h         # how long known clusters are served while their source is down; the default is no limit

authentication:
  tokenReview:
    cacheAcceptedFor: 30s         # never beyond the token's expiry; two seconds for a write
    cacheRejectedFor: 5s

authorization:
  cacheAllowedFor: 30s            # two seconds for a write
  cacheDeniedFor: 5s
  recheckInterval: 10s            # how often the tokens and grants of open streams are checked

# Connections to managed clusters.
upstream:
  connectTimeout: 5s              # DNS, TCP, any proxy and TLS together
  responseTimeout: 5m             # the wait for a reply's headers, except behind a proxy subresource
  maxReplyHeaderSize: 32Ki        # at most 256Ki; over 64Ki, some clients drop their connection with all its watches
  pingInterval: 10s               # how long a connection may be silent before it gets a PING
  pingTimeout: 5s                 # the wait for its answer, and for the check of a server that may be sick
  idleTimeout: 80s                # how long an unused connection is kept
  maxConnectionAge: 30m           # after this it takes no new requests, so that a new DNS answer comes into use
  refreshWait: 2s                 # how long a request that met a 401 waits for a new credential
  keepLastGoodFor: 15m            # how long the last good version of an unusable Secret serves
  retireOver: 10s                 # the period over which watches leave a replaced endpoint

credentials:
  timeout: 20s                    # one attempt to obtain a credential
  renewWithin: 12h                # the longest that a credential is used before it is renewed
  maxConcurrentPlugins: 4         # at most 255
  maxOutputSize: 256Ki            # what a plugin may print, or a token service may answer

limits:
  # memoryBudget: 512Mi           # at least 16Mi; the default is half of the container's limit, or of the machine
  perCaller: {requests: 10000, streams: 200000}
  perCluster: {requests: 4000, streams: 20000}
  perCallerAndCluster: {requests: 2000, streams: 15000}
  maxConnections: 50000           # on which a caller has authenticated; one caller gets about half, and then 429
  maxConnectionsPerCluster: 2048  # apart from its probe's; a request waits a second for one, and then gets 429
  maxStreamsPerConnection: 10000  # on one caller's HTTP/2 connection
  maxFleetRequestsPerCaller: 16   # lists, queries and confirmations under /fleet in flight
  maxFleetWatchesPerCaller: 64    # open watches under /fleet
  maxQueryConcurrency: 64         # the clusters that one fleet query or watch lists at once
  maxQueryPageSize: 32Mi          # one page or event there; a query's pages of over 256Ki also share this much
  maxHeaderSize: 64Ki             # a request's path and headers
  # maxBodySize: 10Mi             # a request's body, which streams; the default is no limit
  maxReplayBodySize: 3Mi          # a body that is kept to be sent again
  replayBudget: 128Mi             # all kept bodies, beyond the first 64Ki of each
  maxWatchEventSize: 8Mi          # an event that is relayed whole
  maxKubeconfigSize: 512Ki        # a kubeconfig, or a key or file that it refers to
  maxCachedTokens: 20000          # remembered token reviews
  maxCachedDecisions: 200000      # remembered access reviews

# For callers. None of these ends a stream that is being read.
timeouts:
  handshake: 10s                  # a caller's TLS handshake
  headers: 10s                    # the first request after that handshake
  idle: 2m                        # a connection with no open request
  stall: 2m                       # a reply that the caller does not read; a session has no such limit
  maxConnectionAge: 15m           # after 80 to 100% of this, the caller is told to open a new connection
  query: 30s                      # one cluster's pages in a fleet query; waiting for the caller does not count
  filePoll: 500ms                 # between looks for changed files; one whose metadata is the same is read once a minute

documentCache:
  enabled: true
  # maxSize: 64Mi                 # at most a quarter of the memory budget; the default is an eighth; one document may take half, up to 32Mi

audit:
  queue: 10000                    # lines that may wait for a slow sink, at most 65,535

health:
  interval: 15s                   # between probes; a failing cluster is tried sooner at first
  timeout: 8s                     # one probe
  maxConcurrentProbes: 256        # across the fleet

shutdown:
  delay: 0s                       # how long to go on serving while unready, so that load balancers notice
  drain: 5s                       # the period over which watches then end
  timeout: 20s                    # from the end of the delay to the exit
