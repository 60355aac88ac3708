// Node's own HTTP/2 server. Its arguments are an address, a port, and these options as JSON:
//   settings     the HTTP/2 settings to announce
//   end, after   call this method of a session ("close" or "goaway") at its `after`th stream
//   idle         close a session that has been idle for this many milliseconds
//   http1        serve HTTP/1.1 alone
const fs = require("node:fs");
const http2 = require("node:http2");
const https = require("node:https");
const zlib = require("node:zlib");

const [address, port, json] = process.argv.slice(2);
const { settings, end, after, idle, http1 } = JSON.parse(json);
const tls = { cert: fs.readFileSync("chain.pem"), key: fs.readFileSync("key.pem") };
const sessions = new Set();
let connections = 0;

const server = http1
  ? https.createServer(tls, handleRequest)
  : http2.createSecureServer({ ...tls, settings, allowHTTP1: true }, handleRequest);

server.on("session", (session) => {
  let streams = 0;
  session.number = ++connections;
  sessions.add(session);
  session.on("stream", () => ++streams === after && session[end]());
  session.on("close", () => sessions.delete(session));
  if (idle) {
    session.setTimeout(idle, () => {
      session.close();
      setImmediate(() => console.log(`closed session ${session.number}.`));
    });
  }
});
server.listen(Number(port), address, () => console.log("listening"));

function handleRequest(request, response) {
  response.setHeader("x-connection", request.stream?.session?.number ?? 0);
  switch (request.url.split("/")[1]) {
    case "post":
      fs.appendFileSync("posts.log", `POST ${request.url} \n`);
      return request.resume().on("end", () => response.end("ok"));
    case "files":
      if (request.method === "PUT") {
        return request.pipe(fs.createWriteStream("file")).on("close", () => response.end());
      }
      if (request.headers["accept-encoding"]?.includes("gzip")) {
        response.setHeader("content-encoding", "gzip");
        return fs.createReadStream("file").pipe(zlib.createGzip()).pipe(response);
      }
      return fs.createReadStream("file").pipe(response);
    case "large":
      return response.end(Buffer.alloc(4 << 20));
    case "small":
      return response.writeHead(413).end("too large");
    case "drain": {
      let bytes = 0;
      request.on("data", (data) => (bytes += data.length));
      request.on("end", () => console.log(`drained ${bytes}.`));
      return response.end("ok");
    }
    case "target":
      return response.end(`${request.headers[":authority"]} ${request.url}`);
    case "stop":
      server.close();
      sessions.forEach((session) => session.close());
      return response.end("ok");
    default:
      return response.end("ok");
  }
}
