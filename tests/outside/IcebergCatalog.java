import jakarta.servlet.DispatcherType;
import jakarta.servlet.Filter;
import jakarta.servlet.http.HttpServlet;
import jakarta.servlet.http.HttpServletRequest;
import jakarta.servlet.http.HttpServletResponse;
import java.io.IOException;
import java.math.BigDecimal;
import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.util.*;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.hadoop.conf.Configuration;
import org.apache.iceberg.*;
import org.apache.iceberg.catalog.TableIdentifier;
import org.apache.iceberg.data.GenericAppenderFactory;
import org.apache.iceberg.data.IcebergGenerics;
import org.apache.iceberg.data.Record;
import org.apache.iceberg.encryption.EncryptedFiles;
import org.apache.iceberg.expressions.Expressions;
import org.apache.iceberg.jdbc.JdbcCatalog;
import org.apache.iceberg.rest.RESTCatalogAdapter;
import org.apache.iceberg.rest.RESTCatalogServlet;
import org.apache.iceberg.util.ByteBuffers;
import org.apache.iceberg.util.JsonUtil;
import org.eclipse.jetty.server.Server;
import org.eclipse.jetty.servlet.*;

/**
 * Usage: IcebergCatalog PORT FOLDER [PROPERTY=VALUE...]
 *
 * <p>Apache Iceberg's own REST catalog, on loopback. Beside it, GET /do/ACTION?table=NAME has the library read a table
 * or do to it what another engine would.
 */
public class IcebergCatalog extends HttpServlet {
  static final Set<String> LOGINS = Set.of("Bearer catalog-secret", "Bearer client-credentials-token:sub=app");
  static final JdbcCatalog CATALOG = new JdbcCatalog();
  /** Tables to compact just before their next commit. */
  static final Set<String> RACED = ConcurrentHashMap.newKeySet();
  /** Tables whose commits get a 503. */
  static final Set<String> DOWN = ConcurrentHashMap.newKeySet();

  public static void main(String[] args) throws Exception {
    var properties = new HashMap<>(Map.of("warehouse", args[1], "clients", "1", "jdbc.strict-mode", "true"));
    properties.put("uri", "jdbc:sqlite:" + args[1] + "/catalog.db?synchronous=OFF");
    properties.put("io-impl", "org.apache.iceberg.io.ResolvingFileIO");
    Arrays.stream(args).skip(2).map(it -> it.split("=", 2)).forEach(pair -> properties.put(pair[0], pair[1]));
    var hadoop = new Configuration();
    hadoop.set("fs.file.impl", "org.apache.hadoop.fs.RawLocalFileSystem");
    CATALOG.setConf(hadoop);
    CATALOG.initialize("test", properties);

    Filter gate = (asked, answer, chain) -> {
      var request = (HttpServletRequest) asked;
      var path = request.getRequestURI();
      var table = request.getMethod().equals("POST") ? path.replace("/v1/namespaces/", "").replace("/tables/", ".") : "";
      if (!path.endsWith("/oauth/tokens") && !LOGINS.contains(String.valueOf(request.getHeader("Authorization")))) {
        ((HttpServletResponse) answer).sendError(401);
      } else if (DOWN.contains(table)) {
        ((HttpServletResponse) answer).sendError(503);
      } else {
        if (RACED.remove(table)) compact(CATALOG.loadTable(TableIdentifier.parse(table)));
        chain.doFilter(asked, answer);
      }
    };
    var context = new ServletContextHandler();
    context.addFilter(new FilterHolder(gate), "/v1/*", EnumSet.of(DispatcherType.REQUEST));
    context.addServlet(new ServletHolder(new RESTCatalogServlet(new RESTCatalogAdapter(CATALOG))), "/*");
    context.addServlet(new ServletHolder(new IcebergCatalog()), "/do/*");
    var server = new Server(new InetSocketAddress("127.0.0.1", Integer.parseInt(args[0])));
    server.setHandler(context);
    server.start();
    System.out.println("ready");
  }

  @Override
  protected void doGet(HttpServletRequest request, HttpServletResponse response) throws IOException {
    response.setCharacterEncoding("UTF-8");
    try {
      var result = act(request.getPathInfo(), request.getParameter("table"), request.getParameter("column"));
      response.getWriter().write(JsonUtil.mapper().writeValueAsString(result));
    } catch (RuntimeException failure) {
      response.setStatus(500);
      failure.printStackTrace(response.getWriter());
    }
  }

  static Object act(String action, String name, String column) throws IOException {
    var id = TableIdentifier.parse(name);
    switch (action) {
      case "/race": return RACED.add(name);
      case "/down": return DOWN.add(name);
      case "/up": return DOWN.remove(name);
      case "/drop": return CATALOG.dropTable(id, false);
      default:
    }
    var table = CATALOG.loadTable(id);
    switch (action) {
      case "/rows": return read(IcebergGenerics.read(table)).stream().map(IcebergCatalog::texts).toList();
      case "/seek": return seek(table, column);
      case "/describe": return describe(table);
      case "/maintain":
        compact(table);
        table.rewriteManifests().clusterBy(file -> 0).commit();
        table.expireSnapshots().expireOlderThan(System.currentTimeMillis()).retainLast(1).commit();
        return true;
      case "/drop-column":
        table.updateSchema().deleteColumn(column).commit();
        return true;
      case "/partition":
        table.updateSpec().addField(Expressions.bucket(column, 1)).commit();
        return true;
      default: throw new IllegalArgumentException(action);
    }
  }

  static List<Record> read(IcebergGenerics.ScanBuilder scan) throws IOException {
    var rows = new ArrayList<Record>();
    try (var found = scan.build()) {
      found.forEach(row -> rows.add(row.copy()));
    }
    return rows;
  }

  /** Counts the values of a column for which a scan plans no file, as it would with wrong bounds. */
  static long seek(Table table, String column) throws IOException {
    var wrapper = new org.apache.iceberg.data.InternalRecordWrapper(table.schema().asStruct());
    var accessor = table.schema().accessorForField(table.schema().findField(column).fieldId());
    var values = read(IcebergGenerics.read(table)).stream().map(row -> accessor.get(wrapper.wrap(row)));
    var scans = values.filter(Objects::nonNull).map(value -> table.newScan().filter(Expressions.equal(column, value)));
    return scans.filter(scan -> !scan.planFiles().iterator().hasNext()).count();
  }

  static Map<String, String> texts(Record row) {
    var cells = new LinkedHashMap<String, String>();
    for (var field : row.struct().fields()) {
      var value = row.getField(field.name());
      if (value instanceof ByteBuffer bytes) value = HexFormat.of().formatHex(ByteBuffers.toByteArray(bytes));
      if (value instanceof BigDecimal number) value = number.toPlainString();
      cells.put(field.name(), value == null ? null : value.toString());
    }
    return cells;
  }

  static Map<String, Object> describe(Table table) {
    var operations = new ArrayList<String>();
    table.snapshots().forEach(snapshot -> operations.add(snapshot.operation()));
    var columns = table.schema().columns().stream().map(it -> it.name() + " " + it.type() + (it.isRequired() ? "!" : ""));
    return Map.of(
        "columns", columns.toList(), "operations", operations, "refs", table.refs().keySet(), "properties", table.properties());
  }

  /** Rewrites the table as one file, as Spark's rewrite_data_files does: under the sequence number that it read. */
  static void compact(Table table) throws IOException {
    var start = table.currentSnapshot();
    var rewrite = table.newRewrite().validateFromSnapshot(start.snapshotId()).dataSequenceNumber(start.sequenceNumber());
    try (var tasks = table.newScan().useSnapshot(start.snapshotId()).planFiles()) {
      tasks.forEach(task -> rewrite.deleteFile(task.file()));
    }
    var partition = new PartitionData(table.spec().partitionType());
    if (table.spec().isPartitioned()) partition.set(0, 0);
    var file = table.io().newOutputFile(table.locationProvider().newDataLocation(UUID.randomUUID() + ".parquet"));
    var writer = new GenericAppenderFactory(table.schema(), table.spec())
        .newDataWriter(EncryptedFiles.plainAsEncryptedOutput(file), FileFormat.PARQUET, partition);
    try (writer) {
      read(IcebergGenerics.read(table).useSnapshot(start.snapshotId()).project(table.schema())).forEach(writer::write);
    }
    rewrite.addFile(writer.toDataFile()).commit();
  }
}
