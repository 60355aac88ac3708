// Fetches a URL through the proxy with Node's own HTTP and TLS clients, as proxy agents do.
const [http, https, tls] = ["http", "https", "tls"].map(require);
const [url, proxy] = [process.argv[1], process.env.https_proxy].map((text) => new URL(text));
const credentials = Buffer.from(`${proxy.username}:${proxy.password}`).toString("base64");
const proxyOptions = { host: proxy.hostname, port: proxy.port, headers: { "proxy-authorization": `Basic ${credentials}` } };

function assertOk(response) {
  if (response.statusCode !== 200) throw new Error(`status ${response.statusCode}`);
  return response;
}
const printBody = (response) => assertOk(response).on("data", console.log.bind(null, "%s")).on("end", process.exit);

if (url.protocol === "http:") {
  http.get({ ...proxyOptions, path: url.href }, printBody);
} else {
  const connect = http.request({ ...proxyOptions, method: "CONNECT", path: url.host });
  connect.on("connect", (response, socket) => {
    assertOk(response);
    https.get(url, { createConnection: () => tls.connect({ socket, host: url.hostname }) }, printBody);
  });
  connect.end();
}
